/* `Sites`, a hash table that is made from a tuple of (weak reference, interceptor, job) and never changes. */
#include "sites.h"

#ifdef __GNUC__
#define PREFETCH __builtin_prefetch
#else
#define PREFETCH (void)
#endif

typedef struct {
    PyObject_HEAD
    PyObject *owned; /* that tuple, from which the sites borrow */
    Site *sites, *latest;
    size_t mask;
} Sites;

static PyObject *referent(PyObject *reference)
{
    return ((PyWeakReference *)reference)->wr_object;
}

/* Returns the module's place, or the free one that it would take. */
static Site *place_of(Sites *self, PyObject *module)
{
    size_t at = (size_t)((uintptr_t)module * UINT64_C(0x9E3779B97F4A7C15) >> 32);
    while (self->sites[at & self->mask].module != NULL && self->sites[at & self->mask].module != module)
        at++;
    return &self->sites[at & self->mask];
}

Site *find_site(PyObject *sites, PyObject *module)
{
    Site *site = place_of((Sites *)sites, module);
    return site->module != NULL && referent(site->reference) == module ? site : NULL;
}

void enter_site(PyObject *sites, Site *site)
{
    Sites *self = (Sites *)sites;
    self->latest->next = site;
    self->latest = site;
    if (site->next != NULL) {
        PREFETCH(site->next->module);
        PREFETCH(site->next->reference);
        PREFETCH(site->next->job);
        PREFETCH(site->next->next);
    }
}

static PyObject *Sites_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *owned;
    Sites *self = PyArg_ParseTuple(args, "O!", &PyTuple_Type, &owned) ? (Sites *)type->tp_alloc(type, 0) : NULL;
    if (self == NULL)
        return NULL;
    self->owned = Py_NewRef(owned);
    while (self->mask < 2 * (size_t)PyTuple_GET_SIZE(owned))
        self->mask = 2 * self->mask + 1;
    if ((self->latest = self->sites = PyMem_Calloc(self->mask + 1, sizeof(Site))) == NULL)
        PyErr_NoMemory();
    for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyTuple_GET_SIZE(owned); at++) {
        Site site = {0};
        PyObject *item = PyTuple_GET_ITEM(owned, at);
        if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 3 || !PyWeakref_CheckRef(PyTuple_GET_ITEM(item, 0))) {
            PyErr_SetString(PyExc_TypeError, "expected a weak reference, an interceptor and a job");
        } else if ((site.module = referent(site.reference = PyTuple_GET_ITEM(item, 0))) != Py_None) {
            site.interceptor = PyTuple_GET_ITEM(item, 1), site.job = PyTuple_GET_ITEM(item, 2);
            *place_of(self, site.module) = site;
        }
    }
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* There is no tp_clear: a cycle can be broken at an interceptor. */
static int Sites_traverse(Sites *self, visitproc visit, void *arg)
{
    Py_VISIT(self->owned);
    return 0;
}

static void Sites_dealloc(Sites *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owned);
    PyMem_Free(self->sites);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject SitesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.Sites",
    .tp_basicsize = sizeof(Sites),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Sites_new,
    .tp_traverse = (traverseproc)Sites_traverse,
    .tp_dealloc = (destructor)Sites_dealloc,
};
