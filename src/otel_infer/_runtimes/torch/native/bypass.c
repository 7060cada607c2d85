/* Passes a call on without entering Python. bypass.py documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

static PyTypeObject BypassType;

typedef struct {
    PyObject_HEAD
    PyObject *target, *method, *scope, *quiet_name, *call_name;
    char bypassable;
} Bypass;

static int Bypass_init(Bypass *self, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *target, *method, *scope;
    if (!PyArg_ParseTuple(args, "OUO!", &target, &method, &PyContextVar_Type, &scope))
        return -1;
    if (self->target != NULL) {
        PyErr_SetString(PyExc_TypeError, "the bypass is already initialised");
        return -1;
    }
    Py_XSETREF(self->method, Py_NewRef(method));
    Py_XSETREF(self->scope, Py_NewRef(scope));
    Py_XSETREF(self->quiet_name, PyUnicode_InternFromString("quiet"));
    Py_XSETREF(self->call_name, PyUnicode_InternFromString("__call__"));
    if (self->quiet_name == NULL || self->call_name == NULL)
        return -1;
    self->target = PyWeakref_NewRef(target, NULL);
    self->bypassable = 1;
    return self->target == NULL ? -1 : 0;
}

/* 1, 0, or -1 on an error. */
static int is_quiet(Bypass *self)
{
    PyObject *held;
    if (PyContextVar_Get(self->scope, Py_None, &held) < 0)
        return -1;
    PyObject *quiet = held == Py_None ? Py_NewRef(held) : PyObject_GetAttr(held, self->quiet_name);
    Py_DECREF(held);
    int answer = quiet == NULL ? -1 : quiet == Py_True;
    Py_XDECREF(quiet);
    return answer;
}

/* A new reference to the target, or to None. */
static PyObject *target_of(Bypass *self)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *target;
    return PyWeakref_GetRef(self->target, &target) == 0 ? Py_NewRef(Py_None) : target;
#else
    return Py_NewRef(PyWeakref_GET_OBJECT(self->target));
#endif
}

static PyObject *Bypass_call(Bypass *self, PyObject *args, PyObject *keywords)
{
    if (self->target == NULL) {
        PyErr_SetString(PyExc_TypeError, "the bypass was never initialised");
        return NULL;
    }
    int quiet = self->bypassable ? is_quiet(self) : 0;
    if (quiet < 0)
        return NULL;
    PyObject *owner = quiet ? target_of(self) : Py_NewRef(self);
    if (owner == NULL)
        return NULL;
    PyObject *method = PyObject_GetAttr(owner, quiet ? self->method : self->call_name);
    PyObject *result = method == NULL ? NULL : PyObject_Call(method, args, keywords);
    Py_XDECREF(method);
    Py_DECREF(owner);
    return result;
}

/* Calls go by this slot, while whoever looks up `__call__` still finds the subclass's. */
static PyObject *Bypass_init_subclass(PyObject *subclass, PyObject *Py_UNUSED(none))
{
    if (subclass != (PyObject *)&BypassType)
        ((PyTypeObject *)subclass)->tp_call = (ternaryfunc)Bypass_call;
    Py_RETURN_NONE;
}

/* There is no tp_clear: the members never change, so a cycle can be broken at another object. */
static int Bypass_traverse(Bypass *self, visitproc visit, void *arg)
{
    Py_VISIT(self->target);
    Py_VISIT(self->method);
    Py_VISIT(self->scope);
    return 0;
}

static void Bypass_dealloc(Bypass *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->target);
    Py_XDECREF(self->method);
    Py_XDECREF(self->scope);
    Py_XDECREF(self->quiet_name);
    Py_XDECREF(self->call_name);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"__init_subclass__", Bypass_init_subclass, METH_NOARGS | METH_CLASS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"target", T_OBJECT_EX, offsetof(Bypass, target), READONLY, NULL},
    {"bypassable", T_BOOL, offsetof(Bypass, bypassable), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyTypeObject BypassType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.Bypass",
    .tp_basicsize = sizeof(Bypass),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)Bypass_init,
    .tp_traverse = (traverseproc)Bypass_traverse,
    .tp_dealloc = (destructor)Bypass_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_bypass", .m_size = -1};

PyMODINIT_FUNC PyInit__bypass(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && PyModule_AddType(module, &BypassType) < 0)
        Py_CLEAR(module);
    return module;
}
