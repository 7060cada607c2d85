/* Times an eager submodule on the CPU as `Interceptor.__call__` in calls.py would, and leaves any
 * other call to that. After each operator the caches are cold, and Python takes 6 us over it. */
#include "usual_call.h"
#include "exceptions.h"

#include <stddef.h>
#include <stdint.h>
#include <time.h>

enum {
    JOBS, USUAL_NS, BEGIN, END, FAIL, NOTES, COUNTER, IS_PICKED, CHECKS_DEVICES, CURRENT_CALLBACK, HAS_MODE,
    TENSOR, PARAMETER, USER_DICT, FIELDS
};
enum { MOST_WORDS = 1024, MOST_ITEMS = 256, MOST_LEVELS = 4 }; /* The last two are as in shapes.py. */
#define MOST_NOTES (1 << 18) /* as many jobs as a run can hold */
#define LONG_CALL_NS 1e6 /* A run is slow only by at least this much. */

/* The types and shapes of a call's tensors, as shapes.py decodes them. */
typedef struct {
    int64_t *words;
    Py_ssize_t count;
    int is_late; /* Inputs that are read after the call. It may have changed a list or a dict. */
} Note;

/* It lives only for one call, so it is in no cycle that needs collecting. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *usual, *interceptor, *module, *stored;
} UsualCall;

static PyObject *parameters_name, *is_cpu_name, *call_impl_name, *dtype_name, *shape_name;

/* Takes the reference. 1, 0, or -1 on an error, as are the next two. */
static int is(PyObject *value, PyObject *expected)
{
    int answer = value == NULL ? -1 : value == expected;
    Py_XDECREF(value);
    return answer;
}

/* Only a plain tensor is asked, outside any mode, since nothing of the program's then runs. */
static int is_plainly_on_cpu(PyObject *usual, PyObject *tensor)
{
    PyObject *kind = (PyObject *)Py_TYPE(tensor);
    if (kind != PyTuple_GET_ITEM(usual, TENSOR) && kind != PyTuple_GET_ITEM(usual, PARAMETER))
        return 0;
    Py_INCREF(tensor);
    int answer = is(PyObject_CallNoArgs(PyTuple_GET_ITEM(usual, HAS_MODE)), Py_False);
    if (answer == 1)
        answer = is(PyObject_GetAttr(tensor, is_cpu_name), Py_True);
    Py_DECREF(tensor);
    return answer;
}

/* By its first weight, or if it has no place for one, its first argument. Anything but None may
 * be a proxy for a tensor, so only None is passed over. */
static int runs_on_cpu(PyObject *usual, PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    PyObject *state = PyObject_GenericGetDict(module, NULL), *value;
    PyObject *weights = state == NULL ? NULL : PyDict_GetItemWithError(state, parameters_name);
    Py_XDECREF(state);
    if (weights == NULL || !PyDict_CheckExact(weights))
        return PyErr_Occurred() ? -1 : 0;
    for (Py_ssize_t at = 0; PyDict_Next(weights, &at, NULL, &value);)
        if (value != Py_None)
            return is_plainly_on_cpu(usual, value);
    for (Py_ssize_t at = 0; at < count && PyDict_GET_SIZE(weights) == 0; at++)
        if (args[at] != Py_None)
            return is_plainly_on_cpu(usual, args[at]);
    return 1;
}

static int add_word(Note *note, int64_t word)
{
    return note->count < MOST_WORDS && (note->words[note->count++] = word, 1);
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

/* As `tensors_in`, but it gives up at a subclass of Tensor, whose own code would answer. */
static int add_value(Note *note, PyObject *usual, PyObject *value, int levels)
{
    PyObject *kind = (PyObject *)Py_TYPE(value), *item;
    int ok = 1, is_user_dict = PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(usual, USER_DICT));
    Py_INCREF(value); /* An allocation can run code that changes the container which holds it. */
    if (kind == PyTuple_GET_ITEM(usual, TENSOR) || kind == PyTuple_GET_ITEM(usual, PARAMETER)) {
        ok = add_tensor(note, value);
    } else if (PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(usual, TENSOR))) {
        ok = 0;
    } else if (note->is_late && (PyList_Check(value) || PyDict_Check(value) || is_user_dict)) {
        ok = 0;
    } else if (levels && (PyTuple_Check(value) || PyList_Check(value))) {
        for (Py_ssize_t at = 0; ok && at < Py_MIN(PySequence_Fast_GET_SIZE(value), MOST_ITEMS); at++)
            ok = add_value(note, usual, PySequence_Fast_GET_ITEM(value, at), levels - 1);
    } else if (levels && PyDict_Check(value)) {
        for (Py_ssize_t at = 0, seen = 0; ok && seen++ < MOST_ITEMS && PyDict_Next(value, &at, NULL, &item);)
            ok = add_value(note, usual, item, levels - 1);
    } else if (levels && is_user_dict) {
        PyObject *state = PyObject_GenericGetDict(value, NULL);
        item = state == NULL ? NULL : PyDict_GetItemString(state, "data");
        ok = item != NULL && PyDict_Check(item) && add_value(note, usual, item, levels);
        Py_XDECREF(state);
    }
    Py_DECREF(value);
    return ok;
}

/* Returns the bytes of one side of a call, or NULL with no error set. It is not inlined, so that a
 * deep recursion of modules does not hold its array on the stack. */
static Py_NO_INLINE PyObject *note_of(PyObject *usual, PyObject *const *values, Py_ssize_t count, int levels,
                                      int is_late)
{
    int64_t words[MOST_WORDS];
    Note note = {words, 0, is_late};
    int ok = is(PyObject_CallNoArgs(PyTuple_GET_ITEM(usual, HAS_MODE)), Py_False) == 1;
    for (Py_ssize_t at = 0; ok && at < count; at++)
        ok = add_value(&note, usual, values[at], levels);
    ok = ok && !PyErr_Occurred() && add_word(&note, 0);
    PyObject *bytes = ok ? PyBytes_FromStringAndSize((char *)words, note.count * 8) : NULL;
    PyErr_Clear(); /* A nested tensor has no shape. */
    return bytes;
}

/* The first weight stands for all, so that a call gets a new note once they are replaced. */
static PyObject *note_of_weight(PyObject *usual, PyObject *module)
{
    PyObject *state = PyObject_GenericGetDict(module, NULL), *first = Py_None;
    PyObject *weights = state == NULL ? NULL : PyDict_GetItem(state, parameters_name);
    Py_ssize_t at = 0;
    PyErr_Clear();
    int has_one = weights != NULL && PyDict_Check(weights) && PyDict_Next(weights, &at, NULL, &first);
    PyObject *note = has_one ? note_of(usual, &first, 1, 0, 0) : PyBytes_FromStringAndSize("", 0);
    Py_XDECREF(state);
    return note;
}

static int64_t now_ns(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Says whether a call is long, and longer than its module's usual one. That estimate falls at once
 * and rises slowly, so that slow calls do not become the usual. */
static int is_slow(PyObject *usual, PyObject *job, double duration_ns)
{
    if (duration_ns < LONG_CALL_NS)
        return 0;
    PyObject *known = PyDict_GetItem(PyTuple_GET_ITEM(usual, USUAL_NS), job);
    double usual_ns = known != NULL && PyFloat_CheckExact(known) ? PyFloat_AS_DOUBLE(known) : LONG_CALL_NS / 2;
    PyObject *next = PyFloat_FromDouble(Py_MIN(duration_ns, usual_ns * 1.1));
    if (next == NULL || PyDict_SetItem(PyTuple_GET_ITEM(usual, USUAL_NS), job, next) < 0)
        PyErr_Clear();
    Py_XDECREF(next);
    return duration_ns > usual_ns * 1.25;
}

static int tell(PyObject *usual, int field, PyObject *job)
{
    return is(PyObject_CallOneArg(PyTuple_GET_ITEM(usual, field), job), Py_None) >= 0;
}

/* Marks the job with the exception that is set, which stays so, or is the context of a later one. */
static void fail(PyObject *usual, PyObject *job)
{
    PyObject *error = caught();
    Py_XDECREF(PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(usual, FAIL), job, error, NULL));
    raise_again(error);
}

/* A picked run notes the shapes of every call. Any other may yet be kept for being slow, and notes
 * those of its slow calls, as they return. */
static PyObject *call_as_job(PyObject *usual, PyObject *job, PyObject *module, PyObject *call, PyObject *const *args,
                             size_t count, PyObject *keywords)
{
    PyObject *notes = PyTuple_GET_ITEM(usual, NOTES), *output = NULL;
    Py_ssize_t given = PyVectorcall_NARGS(count) + (keywords == NULL ? 0 : PyTuple_GET_SIZE(keywords));
    int is_picked = PyTuple_GET_ITEM(usual, IS_PICKED) == Py_True;
    PyObject *note = is_picked ? note_of(usual, args, given, MOST_LEVELS - 2, 0) : NULL;
    PyObject *place = PyIter_Next(PyTuple_GET_ITEM(usual, COUNTER));
    PyErr_Clear();
    int64_t start_ns = now_ns();
    if (tell(usual, BEGIN, job))
        output = PyObject_Vectorcall(call, args, count, keywords);
    if (output == NULL)
        fail(usual, job);
    else if (!tell(usual, END, job))
        Py_CLEAR(output);
    if (output != NULL && !is_picked && is_slow(usual, job, (double)(now_ns() - start_ns)))
        note = note_of(usual, args, given, MOST_LEVELS - 2, 1);
    if (output != NULL && note != NULL && place != NULL && PyDict_GET_SIZE(notes) < MOST_NOTES) {
        PyBytes_ConcatAndDel(&note, note_of(usual, &output, 1, MOST_LEVELS, 0));
        if (note != NULL)
            PyBytes_ConcatAndDel(&note, note_of_weight(usual, module));
        PyObject *pair = note == NULL ? NULL : PyTuple_Pack(2, job, note);
        if (pair == NULL || PyDict_SetItem(notes, place, pair) < 0)
            PyErr_Clear();
        Py_XDECREF(pair);
    }
    Py_XDECREF(place);
    Py_XDECREF(note);
    return output;
}

static PyObject *timed(PyObject *bound, PyObject *const *args, size_t count, PyObject *keywords)
{
    UsualCall *self = (UsualCall *)bound;
    PyObject *usual = self->usual, *module = self->module, *interceptor = self->interceptor, *stored = self->stored;
    int is_usual = is(PyObject_CallNoArgs(PyTuple_GET_ITEM(usual, CURRENT_CALLBACK)), Py_None);
    if (is_usual == 1 && PyTuple_GET_ITEM(usual, CHECKS_DEVICES) == Py_True)
        is_usual = runs_on_cpu(usual, module, args, PyVectorcall_NARGS(count));
    PyObject *job = is_usual == 1 ? PyDict_GetItemWithError(PyTuple_GET_ITEM(usual, JOBS), interceptor) : NULL;
    if (PyErr_Occurred())
        return NULL;
    Py_XINCREF(job);
    PyObject *call = job == NULL         ? PyMethod_New(interceptor, module)
                     : stored == Py_None ? PyObject_GetAttr(module, call_impl_name)
                                         : Py_NewRef(stored);
    PyObject *output = call == NULL  ? NULL
                       : job == NULL ? PyObject_Vectorcall(call, args, count, keywords)
                                     : call_as_job(usual, job, module, call, args, count, keywords);
    Py_XDECREF(call);
    Py_XDECREF(job);
    return output;
}

static void UsualCall_dealloc(UsualCall *self)
{
    Py_DECREF(self->usual);
    Py_DECREF(self->interceptor);
    Py_DECREF(self->module);
    Py_DECREF(self->stored);
    PyObject_Free(self);
}

static PyTypeObject UsualCallType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.UsualCall",
    .tp_basicsize = sizeof(UsualCall),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(UsualCall, call),
    .tp_call = PyVectorcall_Call,
    .tp_dealloc = (destructor)UsualCall_dealloc,
};

PyObject *usual_call(PyObject *usual, PyObject *interceptor, PyObject *module, PyObject *stored)
{
    if (!PyTuple_Check(usual) || PyTuple_GET_SIZE(usual) != FIELDS || !PyDict_Check(PyTuple_GET_ITEM(usual, JOBS))
        || !PyDict_Check(PyTuple_GET_ITEM(usual, USUAL_NS)) || !PyDict_Check(PyTuple_GET_ITEM(usual, NOTES))
        || !PyIter_Check(PyTuple_GET_ITEM(usual, COUNTER)))
        return PyErr_Format(PyExc_TypeError, "expected the fields of a usual call");
    UsualCall *self = PyObject_New(UsualCall, &UsualCallType);
    if (self != NULL)
        *self = (UsualCall){self->ob_base, timed, Py_NewRef(usual), Py_NewRef(interceptor), Py_NewRef(module),
                            Py_NewRef(stored)};
    return (PyObject *)self;
}

int prepare_usual_calls(void)
{
    return PyType_Ready(&UsualCallType) == 0
           && (parameters_name = PyUnicode_InternFromString("_parameters"))
           && (dtype_name = PyUnicode_InternFromString("dtype"))
           && (shape_name = PyUnicode_InternFromString("shape"))
           && (is_cpu_name = PyUnicode_InternFromString("is_cpu"))
           && (call_impl_name = PyUnicode_InternFromString("_call_impl"));
}
