/* `Sites`, a hash table that is made from a tuple of (weak reference, interceptor, job). */
#include "sites.h"

typedef struct {
    PyObject_HEAD
    PyObject *owned, *references; /* that tuple, and a list, from which the sites borrow */
    Site *sites, *latest;
    size_t mask, deaths; /* that it has allowed for */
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

/* How many modules of any table have died. It spares each call a look at its weak reference. */
static size_t deaths;

static PyObject *count_death(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(reference))
{
    deaths++;
    Py_RETURN_NONE;
}

static void forget_the_dead(Sites *self)
{
    self->deaths = deaths;
    for (Site *site = self->sites; site <= self->sites + self->mask; site++)
        if (site->module != NULL && referent(site->reference) != site->module)
            site->module = Py_None; /* It keeps its place, since others may lie beyond it. */
}

Site *find_site(PyObject *sites, PyObject *module)
{
    if (((Sites *)sites)->deaths != deaths)
        forget_the_dead((Sites *)sites);
    Site *site = place_of((Sites *)sites, module);
    return site->module != NULL ? site : NULL;
}

void enter_site(PyObject *sites, Site *site)
{
    Sites *self = (Sites *)sites;
    self->latest->next = site;
    self->latest->next_job = site->job;
    self->latest = site;
}

/* Adds a site for a module that is alive, with a weak reference of its own. */
static void add_site(Sites *self, PyObject *item, PyObject *on_death)
{
    PyObject *module = Py_NewRef(referent(PyTuple_GET_ITEM(item, 0)));
    PyObject *reference = module == Py_None ? NULL : PyWeakref_NewRef(module, on_death);
    if (reference != NULL && PyList_Append(self->references, reference) == 0)
        *place_of(self, module) = (Site){.module = module, .reference = reference,
                                         .interceptor = PyTuple_GET_ITEM(item, 1), .job = PyTuple_GET_ITEM(item, 2)};
    Py_XDECREF(reference);
    Py_DECREF(module);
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
    static PyMethodDef definition = {"count_death", count_death, METH_O, NULL};
    PyObject *on_death = PyErr_Occurred() || !(self->references = PyList_New(0)) ? NULL : PyCFunction_New(&definition, NULL);
    for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyTuple_GET_SIZE(owned); at++) {
        PyObject *item = PyTuple_GET_ITEM(owned, at);
        if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 3 || !PyWeakref_CheckRef(PyTuple_GET_ITEM(item, 0)))
            PyErr_SetString(PyExc_TypeError, "expected a weak reference, an interceptor and a job");
        else
            add_site(self, item, on_death);
    }
    Py_XDECREF(on_death);
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* There is no tp_clear: a cycle can be broken at an interceptor. */
static int Sites_traverse(Sites *self, visitproc visit, void *arg)
{
    Py_VISIT(self->owned);
    Py_VISIT(self->references);
    return 0;
}

static void Sites_dealloc(Sites *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owned);
    Py_XDECREF(self->references);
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
