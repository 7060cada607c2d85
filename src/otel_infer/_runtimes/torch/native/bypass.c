/* A property that gives the usual answers of `_read` in slot.py without entering Python.
 * It is a subclass of `property`, whose Python getter is all that Dynamo can see through. */
#include "field.h"
#include "notes.h"
#include "tensors.h"

#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

typedef struct {
    PyObject *name, *interceptors, *outermost, *module_call, *intercept;
} State;

static PyObject *default_key, *call_impl_name;
static Field bypassable_field = {.name = "bypassable"}, idle_field = {.name = "idle"};
static Field skips_jobs_field = {.name = "skips_jobs"}, fast_path_field = {.name = "fast_path"};
static Field too_deep_field = {.name = "too_deep"};

/* Returns our fields, which follow those of `property`, whose struct is private. */
static State *state_of(PyObject *self)
{
    return (State *)((char *)self + PyProperty_Type.tp_basicsize);
}

static int Slot_init(PyObject *self, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *read, *write, *delete, *name, *interceptors, *outermost, *module_call, *intercept = Py_None;
    if (!PyArg_ParseTuple(args, "OOOUO!O!O!|O", &read, &write, &delete, &name, &PyDict_Type,
                          &interceptors, &PyContextVar_Type, &outermost, &PyCode_Type, &module_call, &intercept))
        return -1;
    State *state = state_of(self);
    if (state->name != NULL) {
        PyErr_SetString(PyExc_TypeError, "the slot is already initialised");
        return -1;
    }
    /* Given no docstring, `property` would copy the getter's to a __dict__, which this lacks. */
    PyObject *for_base = Py_BuildValue("OOOs", read, write, delete, "");
    int failed = for_base == NULL || PyProperty_Type.tp_init(self, for_base, NULL) < 0;
    Py_XDECREF(for_base);
    if (failed)
        return -1;
    *state = (State){Py_NewRef(name), Py_NewRef(interceptors), Py_NewRef(outermost),
                     Py_NewRef(module_call), Py_NewRef(intercept)};
    return 0;
}

/* Says whether a member is True. It and `is_bypassed` return -1 on an error. */
static int read_flag(PyObject *owner, Field *field)
{
    PyObject *value = field_of(owner, field);
    int result = value == NULL ? -1 : value == Py_True;
    Py_XDECREF(value);
    return result;
}

static int is_bypassed(PyObject *outer, PyObject *interceptor)
{
    int skips_jobs = outer == Py_None ? 0 : read_flag(outer, &skips_jobs_field);
    int bypassed = skips_jobs == 1 ? read_flag(interceptor, &bypassable_field) : skips_jobs;
    return skips_jobs == 1 && bypassed == 0 ? read_flag(outer, &too_deep_field) : bypassed;
}

/* Returns the running frame's code, or NULL. PyEval_GetFrame would make an object of each module's frame. */
static PyObject *running_code(void)
{
#if PY_VERSION_HEX < 0x030C0000
    _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    return frame == NULL ? NULL : Py_NewRef(frame->f_code);
#elif PY_VERSION_HEX < 0x030D0000
    struct _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    return frame == NULL ? NULL : PyUnstable_InterpreterFrame_GetCode(frame);
#else
    struct _PyInterpreterFrame *frame = PyThreadState_Get()->current_frame;
    return frame == NULL ? NULL : PyUnstable_InterpreterFrame_GetCode(frame);
#endif
}

static int is_read_by_module_call(State *state)
{
    return is_same(running_code(), state->module_call) == 1;
}

/* Returns a new reference to the value or to None, or NULL on an error. */
static PyObject *lookup(PyObject *dict, PyObject *key)
{
    PyObject *value = PyDict_GetItemWithError(dict, key);
    return value == NULL && PyErr_Occurred() ? NULL : Py_NewRef(value == NULL ? Py_None : value);
}

static PyObject *stored_in(State *state, PyObject *module)
{
    PyObject *dict = PyObject_GenericGetDict(module, NULL);
    PyObject *stored = dict == NULL ? NULL : lookup(dict, state->name);
    Py_XDECREF(dict);
    return stored;
}

static PyObject *interceptor_of(State *state, PyObject *module)
{
    PyObject *id = PyLong_FromVoidPtr(module);
    PyObject *interceptor = id == NULL ? NULL : lookup(state->interceptors, id);
    Py_XDECREF(id);
    if (interceptor != Py_None)
        return interceptor;
    Py_DECREF(interceptor);
    return lookup(state->interceptors, default_key);
}

/* Returns the callable for a call that can take the fast path, None for any other, or NULL on an error. */
static PyObject *fast_call_of(State *state, PyObject *module, PyObject *outer)
{
    PyObject *fast_path = outer == Py_None ? Py_NewRef(outer) : field_of(outer, &fast_path_field);
    if (fast_path == NULL || fast_path == Py_None)
        return fast_path;
    Site *site = site_in(fast_path, module);
    int is_fast = site != NULL && is_read_by_module_call(state);
    PyObject *stored = is_fast ? stored_in(state, module) : NULL;
    PyObject *call = !is_fast ? Py_NewRef(Py_None) : stored == NULL ? NULL : new_fast_call(fast_path, site, module, stored);
    Py_DECREF(fast_path);
    Py_XDECREF(stored);
    return call;
}

/* An outermost call goes to `intercept`, which spares it the interceptor's Python. */
static PyObject *bind_interceptor(State *state, PyObject *interceptor, PyObject *module, PyObject *outer)
{
    int is_outermost = outer == Py_None && state->intercept != Py_None;
    PyObject *function = is_outermost ? PyMethod_New(state->intercept, interceptor) : Py_NewRef(interceptor);
    PyObject *bound = function == NULL ? NULL : PyMethod_New(function, module);
    Py_XDECREF(function);
    return bound;
}

/* Returns what is in the slot, and leaves any reader but `Module.__call__` to the Python getter. */
static PyObject *read_slot(PyObject *self, PyObject *module, PyObject *interceptor, PyObject *outer)
{
    State *state = state_of(self);
    int bypassed = interceptor == Py_None ? 1 : is_bypassed(outer, interceptor);
    if (bypassed)
        return bypassed < 0 ? NULL : stored_in(state, module);
    if (!is_read_by_module_call(state))
        return PyProperty_Type.tp_descr_get(self, module, NULL);
    int idle = read_flag(interceptor, &idle_field);
    if (idle != 1)
        return idle < 0 ? NULL : bind_interceptor(state, interceptor, module, outer);
    PyObject *stored = stored_in(state, module);
    if (stored != Py_None)
        return stored;
    Py_DECREF(stored);
    return PyObject_GetAttr(module, call_impl_name);
}

static PyObject *Slot_get(PyObject *self, PyObject *module, PyObject *type)
{
    if (module == NULL || module == Py_None || state_of(self)->name == NULL)
        return PyProperty_Type.tp_descr_get(self, module, type);
    PyObject *outer;
    if (PyContextVar_Get(state_of(self)->outermost, Py_None, &outer) < 0)
        return NULL;
    PyObject *result = fast_call_of(state_of(self), module, outer);
    if (result == Py_None) {
        PyObject *interceptor = interceptor_of(state_of(self), module);
        Py_SETREF(result, interceptor == NULL ? NULL : read_slot(self, module, interceptor, outer));
        Py_XDECREF(interceptor);
    }
    Py_DECREF(outer);
    return result;
}

/* There is no tp_clear: the state never changes, so a cycle can be broken at another object. */
static int Slot_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(state_of(self)->interceptors);
    Py_VISIT(state_of(self)->outermost);
    Py_VISIT(state_of(self)->intercept);
    return PyProperty_Type.tp_traverse(self, visit, arg);
}

static void Slot_dealloc(PyObject *self)
{
    State state = *state_of(self);
    PyProperty_Type.tp_dealloc(self);
    Py_XDECREF(state.name);
    Py_XDECREF(state.interceptors);
    Py_XDECREF(state.outermost);
    Py_XDECREF(state.module_call);
    Py_XDECREF(state.intercept);
}

static PyTypeObject SlotType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.Slot",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_init = Slot_init,
    .tp_descr_get = Slot_get,
    .tp_traverse = Slot_traverse,
    .tp_dealloc = Slot_dealloc,
};

static PyMethodDef functions[] = {
    {"outermost_callers", outermost_callers, METH_O, NULL},
    {"set_tensor_layout", set_tensor_layout, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_bypass", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__bypass(void)
{
    SlotType.tp_base = &PyProperty_Type;
    SlotType.tp_basicsize = PyProperty_Type.tp_basicsize + (Py_ssize_t)sizeof(State);
    if (!init_fast_path() || !init_notes() || !(default_key = PyLong_FromLong(0)) ||
        !(call_impl_name = PyUnicode_InternFromString("_call_impl")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && (PyModule_AddType(module, &SlotType) < 0 || PyModule_AddType(module, &SitesType) < 0
                           || PyModule_AddType(module, &NoteLogType) < 0))
        Py_CLEAR(module);
    return module;
}
