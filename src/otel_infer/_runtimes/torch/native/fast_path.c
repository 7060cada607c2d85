/* The fast path for the usual call, which is that of an eager submodule on the CPU. It times the
 * call as `Interceptor.__call__` in calls.py would, and leaves any other call to that. After each
 * operator the caches are cold, and Python takes 6 us over it. */
#include "fast_path.h"
#include "exceptions.h"

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define MAX_WORDS 2048
#define MAX_NOTES (1 << 18) /* as many jobs as a run can hold */
#define LONG_CALL_NS 1e6 /* A run is slow only by at least this much. */

/* The types and shapes of a call's tensors, as shapes.py decodes them. */
typedef struct {
    int64_t *words;
    Py_ssize_t count;
    int is_late; /* True for inputs that are read after a call, which may have changed a list or a dict. */
} Note;

/* The callable for one call of a module. It lives no longer, so it is in no cycle to collect. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *state, *module, *stored;
    Site *site; /* which `state` keeps alive */
} FastCall;

static PyObject *parameters_name, *is_cpu_name, *call_impl_name, *dtype_name, *shape_name;

/* Says whether this is a plain tensor on the CPU. It asks no subclass, and nothing under a mode,
 * since the program's own code would then run. It returns -1 on an error. */
static int is_plainly_on_cpu(PyObject *const *of_torch, PyObject *tensor)
{
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (type != of_torch[TENSOR - CURRENT_CALLBACK] && type != of_torch[PARAMETER - CURRENT_CALLBACK])
        return 0;
    Py_INCREF(tensor);
    int result = is_same(PyObject_CallNoArgs(of_torch[HAS_MODE - CURRENT_CALLBACK]), Py_False);
    if (result == 1)
        result = is_same(PyObject_GetAttr(tensor, is_cpu_name), Py_True);
    Py_DECREF(tensor);
    return result;
}

/* Anything but None may be a proxy for a tensor, so only None is passed over. */
int runs_on_cpu(PyObject *const *of_torch, PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    PyObject *dict = PyObject_GenericGetDict(module, NULL), *value;
    PyObject *weights = dict == NULL ? NULL : PyDict_GetItemWithError(dict, parameters_name);
    Py_XDECREF(dict);
    if (weights == NULL || !PyDict_CheckExact(weights))
        return PyErr_Occurred() ? -1 : 0;
    for (Py_ssize_t at = 0; PyDict_Next(weights, &at, NULL, &value);)
        if (value != Py_None)
            return is_plainly_on_cpu(of_torch, value);
    for (Py_ssize_t at = 0; at < count && PyDict_GET_SIZE(weights) == 0; at++)
        if (args[at] != Py_None)
            return is_plainly_on_cpu(of_torch, args[at]);
    return 1;
}

static int add_word(Note *note, int64_t word)
{
    if (note->count == MAX_WORDS)
        return 0;
    note->words[note->count++] = word;
    return 1;
}

static int add_tensor(Note *note, PyObject *tensor)
{
    PyObject *dtype = PyObject_GetAttr(tensor, dtype_name);
    PyObject *shape = dtype == NULL ? NULL : PyObject_GetAttr(tensor, shape_name);
    int ok = shape != NULL && PyTuple_Check(shape) && add_word(note, (intptr_t)dtype)
             && add_word(note, PyTuple_GET_SIZE(shape));
    for (Py_ssize_t axis = 0; ok && axis < PyTuple_GET_SIZE(shape); axis++) {
        PyObject *length = PyTuple_GET_ITEM(shape, axis);
        ok = PyLong_CheckExact(length) && add_word(note, PyLong_AsLongLong(length));
    }
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
    return ok;
}

/* Adds the tensors that `tensors_in` would find, but fails at a subclass, whose own code would run. */
static int add_value(Note *note, PyObject *state, PyObject *value, int levels)
{
    PyObject *type = (PyObject *)Py_TYPE(value), *item;
    int ok = 1, is_user_dict = PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(state, USER_DICT));
    Py_INCREF(value); /* An allocation can run code that changes the container which holds it. */
    if (type == PyTuple_GET_ITEM(state, TENSOR) || type == PyTuple_GET_ITEM(state, PARAMETER)) {
        ok = add_tensor(note, value);
    } else if (PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(state, TENSOR))) {
        ok = 0;
    } else if (note->is_late && (PyList_Check(value) || PyDict_Check(value) || is_user_dict)) {
        ok = 0;
    } else if (levels && (PyTuple_Check(value) || PyList_Check(value))) {
        for (Py_ssize_t at = 0; ok && at < Py_MIN(PySequence_Fast_GET_SIZE(value), MAX_ITEMS); at++)
            ok = add_value(note, state, PySequence_Fast_GET_ITEM(value, at), levels - 1);
    } else if (levels && PyDict_Check(value)) {
        for (Py_ssize_t at = 0, seen = 0; ok && seen++ < MAX_ITEMS && PyDict_Next(value, &at, NULL, &item);)
            ok = add_value(note, state, item, levels - 1);
    } else if (levels && is_user_dict) {
        PyObject *dict = PyObject_GenericGetDict(value, NULL);
        item = dict == NULL ? NULL : PyDict_GetItemString(dict, "data");
        ok = item != NULL && PyDict_Check(item) && add_value(note, state, item, levels);
        Py_XDECREF(dict);
    }
    Py_DECREF(value);
    return ok;
}

static PyObject *bytes_of(Note *note, int ok)
{
    ok = ok && !PyErr_Occurred() && add_word(note, 0);
    PyObject *bytes = ok ? PyBytes_FromStringAndSize((char *)note->words, note->count * 8) : NULL;
    PyErr_Clear(); /* A nested tensor has no shape. */
    return bytes;
}

/* Adds a module's first weight, so that a call's note changes if they are replaced. */
static int add_weight(Note *note, PyObject *state, PyObject *module)
{
    PyObject *dict = PyObject_GenericGetDict(module, NULL), *first = Py_None;
    PyObject *weights = dict == NULL ? NULL : PyDict_GetItem(dict, parameters_name);
    Py_ssize_t at = 0;
    if (weights != NULL && PyDict_Check(weights))
        PyDict_Next(weights, &at, NULL, &first);
    int ok = dict != NULL && add_value(note, state, first, 0) && add_word(note, 0);
    Py_XDECREF(dict);
    return ok;
}

/* These two return bytes, or NULL with no error set. They are not inlined, so that a deep recursion of
 * modules does not hold their arrays on the stack. */
static Py_NO_INLINE PyObject *note_inputs(PyObject *state, PyObject *module, PyObject *const *values, Py_ssize_t count,
                                          int is_late)
{
    int64_t words[MAX_WORDS];
    Note note = {words, 0, is_late};
    int ok = is_same(PyObject_CallNoArgs(PyTuple_GET_ITEM(state, HAS_MODE)), Py_False) == 1 && add_weight(&note, state, module);
    for (Py_ssize_t at = 0; ok && at < count; at++)
        ok = add_value(&note, state, values[at], MAX_LEVELS - 2);
    return bytes_of(&note, ok);
}

static Py_NO_INLINE PyObject *note_with_output(PyObject *state, PyObject *of_inputs, PyObject *output)
{
    int64_t words[MAX_WORDS];
    Note note = {memcpy(words, PyBytes_AS_STRING(of_inputs), (size_t)Py_SIZE(of_inputs)), Py_SIZE(of_inputs) / 8, 0};
    int ok = is_same(PyObject_CallNoArgs(PyTuple_GET_ITEM(state, HAS_MODE)), Py_False) == 1;
    return bytes_of(&note, ok && add_value(&note, state, output, MAX_LEVELS));
}

static int64_t now_ns(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Says whether a call is long, and longer than its module's typical one. That estimate falls at once
 * and rises slowly, so that slow calls do not become typical. */
static int is_slow(Site *site, double duration_ns)
{
    if (duration_ns < LONG_CALL_NS)
        return 0;
    double typical_ns = site->typical_ns ? site->typical_ns : LONG_CALL_NS / 2;
    site->typical_ns = Py_MIN(duration_ns, typical_ns * 1.1);
    return duration_ns > typical_ns * 1.25;
}

static int notify(PyObject *state, int field, PyObject *job)
{
    return is_same(PyObject_CallOneArg(PyTuple_GET_ITEM(state, field), job), Py_None) >= 0;
}

/* Marks the job with the exception that is set, which stays so, or is the context of a later one. */
static void fail(PyObject *state, PyObject *job)
{
    PyObject *error = caught();
    Py_XDECREF(PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(state, FAIL), job, error, NULL));
    raise_again(error);
}

/* Makes the call as a job. A picked run notes the shapes of every call. Any other may yet be kept
 * for being slow, and notes those of its slow calls, as they return. */
static PyObject *call_as_job(PyObject *state, Site *site, PyObject *module, PyObject *call, PyObject *const *args,
                             size_t count, PyObject *keywords)
{
    PyObject *notes = PyTuple_GET_ITEM(state, NOTES), *job = site->job, *output = NULL;
    enter_site(PyTuple_GET_ITEM(state, SITES), site);
    const Site *next = site->next;
    const PyObject *next_job = site->next_job;
    prefetch_site(next, next_job);
    Py_ssize_t total = PyVectorcall_NARGS(count) + (keywords == NULL ? 0 : PyTuple_GET_SIZE(keywords));
    int is_picked = PyTuple_GET_ITEM(state, IS_PICKED) == Py_True;
    PyObject *note = is_picked ? note_inputs(state, module, args, total, 0) : NULL;
    PyObject *index = PyIter_Next(PyTuple_GET_ITEM(state, CALL_INDEXES));
    PyErr_Clear();
    int64_t start_ns = now_ns();
    if (notify(state, BEGIN, job))
        output = PyObject_Vectorcall(call, args, count, keywords);
    prefetch_site(next, next_job); /* The call's operators may have pushed it out again. */
    if (output == NULL)
        fail(state, job);
    else if (!notify(state, END, job))
        Py_CLEAR(output);
    if (output != NULL && !is_picked && is_slow(site, (double)(now_ns() - start_ns)))
        note = note_inputs(state, module, args, total, 1);
    if (output != NULL && note != NULL && index != NULL && PyDict_GET_SIZE(notes) < MAX_NOTES) {
        Py_SETREF(note, note_with_output(state, note, output));
        PyObject *pair = note == NULL ? NULL : PyTuple_Pack(2, job, note);
        if (pair == NULL || PyDict_SetItem(notes, index, pair) < 0)
            PyErr_Clear();
        Py_XDECREF(pair);
    }
    Py_XDECREF(index);
    Py_XDECREF(note);
    return output;
}

static PyObject *FastCall_call(PyObject *bound, PyObject *const *args, size_t count, PyObject *keywords)
{
    FastCall *self = (FastCall *)bound;
    PyObject *state = self->state, *module = self->module, *stored = self->stored;
    int is_fast = is_same(PyObject_CallNoArgs(PyTuple_GET_ITEM(state, CURRENT_CALLBACK)), Py_None);
    if (is_fast == 1 && PyTuple_GET_ITEM(state, CHECKS_DEVICES) == Py_True)
        is_fast = runs_on_cpu(&PyTuple_GET_ITEM(state, CURRENT_CALLBACK), module, args, PyVectorcall_NARGS(count));
    if (is_fast < 0)
        return NULL;
    PyObject *call = !is_fast            ? PyMethod_New(self->site->interceptor, module)
                     : stored == Py_None ? PyObject_GetAttr(module, call_impl_name)
                                         : Py_NewRef(stored);
    PyObject *output = call == NULL ? NULL
                       : is_fast    ? call_as_job(state, self->site, module, call, args, count, keywords)
                                    : PyObject_Vectorcall(call, args, count, keywords);
    Py_XDECREF(call);
    return output;
}

static void FastCall_dealloc(FastCall *self)
{
    Py_DECREF(self->state);
    Py_DECREF(self->module);
    Py_DECREF(self->stored);
    PyObject_Free(self);
}

static PyTypeObject FastCallType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.FastCall",
    .tp_basicsize = sizeof(FastCall),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(FastCall, call),
    .tp_call = PyVectorcall_Call,
    .tp_dealloc = (destructor)FastCall_dealloc,
};

Site *site_in(PyObject *state, PyObject *module)
{
    int is_valid = PyTuple_Check(state) && PyTuple_GET_SIZE(state) == STATE_SIZE
                   && Py_IS_TYPE(PyTuple_GET_ITEM(state, SITES), &SitesType) && PyDict_Check(PyTuple_GET_ITEM(state, NOTES))
                   && PyIter_Check(PyTuple_GET_ITEM(state, CALL_INDEXES));
    return is_valid ? find_site(PyTuple_GET_ITEM(state, SITES), module) : NULL;
}

PyObject *new_fast_call(PyObject *state, Site *site, PyObject *module, PyObject *stored)
{
    FastCall *self = PyObject_New(FastCall, &FastCallType);
    if (self != NULL)
        *self = (FastCall){self->ob_base, FastCall_call, Py_NewRef(state), Py_NewRef(module), Py_NewRef(stored), site};
    return (PyObject *)self;
}

int init_fast_path(void)
{
    return PyType_Ready(&FastCallType) == 0
           && (parameters_name = PyUnicode_InternFromString("_parameters"))
           && (dtype_name = PyUnicode_InternFromString("dtype"))
           && (shape_name = PyUnicode_InternFromString("shape"))
           && (is_cpu_name = PyUnicode_InternFromString("is_cpu"))
           && (call_impl_name = PyUnicode_InternFromString("_call_impl"));
}
