/* The fast path for the usual call, which is that of an eager submodule on the CPU. It times the
 * call as `Interceptor.__call__` in calls.py would, and leaves any other call to that. After each
 * operator the caches are cold, and Python takes 6 us over it. */
#include "fast_path.h"
#include "exceptions.h"
#include "notes.h"
#include "recorder.h"
#include "tensors.h"

#include <stddef.h>
#include <stdint.h>

#define LONG_CALL_NS 1000000 /* A run is slow only by at least this much. */

/* The callable for one call of a module. It lives no longer, so it is in no cycle to collect. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *state, *module, *stored;
    Site *site; /* which `state` keeps alive */
} FastCall;

static PyObject *parameters_name, *is_cpu_name, *call_impl_name;

/* Says whether this is a plain tensor on the CPU. It asks no subclass, and nothing under a mode,
 * since the program's own code would then run. It returns -1 on an error. */
static int is_plainly_on_cpu(PyObject *const *of_torch, PyObject *tensor)
{
    PyObject *type = (PyObject *)Py_TYPE(tensor), *dtype;
    if (type != of_torch[TENSOR - CURRENT_CALLBACK] && type != of_torch[PARAMETER - CURRENT_CALLBACK])
        return 0;
    Py_INCREF(tensor);
    int result = is_same(PyObject_CallNoArgs(of_torch[HAS_MODE - CURRENT_CALLBACK]), Py_False);
    if (result == 1 && sizes_on_cpu(tensor, &dtype) == NULL)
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

/* Says whether a call is long, and longer than its module's typical one. That estimate falls at once
 * and rises slowly, so that slow calls do not become typical. */
static int is_slow(Site *site, int64_t duration_ns)
{
    if (duration_ns < LONG_CALL_NS)
        return 0;
    int64_t typical_ns = site->typical_ns ? site->typical_ns : LONG_CALL_NS / 2;
    site->typical_ns = Py_MIN(duration_ns, typical_ns + typical_ns / 10);
    return duration_ns > typical_ns + typical_ns / 4;
}

static void prefetch_two(const void *one, const void *other)
{
#ifdef __GNUC__
    __builtin_prefetch(one);
    __builtin_prefetch(other);
#else
    (void)one, (void)other;
#endif
}

/* Calls a function with one argument, or with NULL for none. One in C is spared the interpreter's cold code. */
static PyObject *call_directly(PyObject *function, PyObject *argument)
{
    if (PyCFunction_CheckExact(function) && PyCFunction_GET_FLAGS(function) == (argument == NULL ? METH_NOARGS : METH_O))
        return PyCFunction_GET_FUNCTION(function)(PyCFunction_GET_SELF(function), argument);
    return argument == NULL ? PyObject_CallNoArgs(function) : PyObject_CallOneArg(function, argument);
}

/* Says whether this thread has no callback of Dynamo's. While no thread has one, frames are evaluated as usual. */
static int is_eager(PyObject *current_callback)
{
    if (_PyInterpreterState_GetEvalFrameFunc(PyThreadState_Get()->interp) == _PyEval_EvalFrameDefault)
        return 1;
    return is_same(call_directly(current_callback, NULL), Py_None);
}

static int notify(PyObject *state, int field, PyObject *job)
{
    return is_same(call_directly(PyTuple_GET_ITEM(state, field), job), Py_None) >= 0;
}

/* Marks the job with the exception that is set, which stays so, or is the context of a later one. */
static void fail(PyObject *state, PyObject *job)
{
    PyObject *error = caught();
    Py_XDECREF(PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(state, FAIL), job, error, NULL));
    raise_again(error);
}

/* Ends the entry if it is the latest that is open, as it nearly always is, and returns the time. Otherwise 0. */
static int64_t close_latest(Recorder *recorder, Py_ssize_t entry)
{
    if (entry < 0 || !recorder->open_count || recorder->open[recorder->open_count - 1].index != entry)
        return 0;
    close_at(recorder, recorder->open_count - 1);
    return recorder->entries[entry].end;
}

/* Makes the call as a job. A picked run notes the shapes of every call. Any other may yet be kept
 * for being slow, and notes those of its slow calls, as they return. */
static PyObject *call_as_job(PyObject *state, Site *site, PyObject *module, PyObject *call, PyObject *const *args,
                             size_t count, PyObject *keywords)
{
    PyObject *job = site->job, *output = NULL;
    enter_site(PyTuple_GET_ITEM(state, SITES), site);
    const Site *next = site->next;
    const PyObject *next_job = site->next_job;
    prefetch_two(next, next_job);
    Py_ssize_t total = PyVectorcall_NARGS(count) + (keywords == NULL ? 0 : PyTuple_GET_SIZE(keywords));
    int is_picked = PyTuple_GET_ITEM(state, IS_PICKED) == Py_True;
    Py_ssize_t inputs = is_picked ? note_inputs(state, module, args, total, 0) : NOT_NOTED;
    Py_ssize_t index = next_call_index(PyTuple_GET_ITEM(state, NOTE_LOG));
    /* The way through `begin` and `end` crosses a dozen pages, each of which the last operator has left cold. */
    Recorder *recorder = PyTuple_GET_ITEM(state, RECORDER) == Py_None ? NULL : (Recorder *)PyTuple_GET_ITEM(state, RECORDER);
    Py_ssize_t entry = recorder != NULL ? open_entry(recorder, job, 0) : notify(state, BEGIN, job) ? NOT_RECORDED : FAILED;
    const Entry *opened = entry < 0 ? NULL : &recorder->entries[entry]; /* It may move during the call. */
    const OpenEntry *stack = entry < 0 ? NULL : recorder->open;
    int64_t start_ns = opened != NULL ? opened->start : now_ns(), end_ns = 0;
    if (entry != FAILED)
        output = PyObject_Vectorcall(call, args, count, keywords);
    prefetch_two(opened, stack);
    prefetch_two(recorder, state);
    prefetch_two(next, next_job); /* The call's operators may have pushed them out again. */
    if (output == NULL)
        fail(state, job);
    else if (!(end_ns = close_latest(recorder, entry)) && !notify(state, END, job))
        Py_CLEAR(output);
    if (output != NULL && !is_picked && is_slow(site, (end_ns ? end_ns : now_ns()) - start_ns))
        inputs = note_inputs(state, module, args, total, 1);
    if (output != NULL && inputs != NOT_NOTED)
        note_output(state, inputs, index, job, output);
    return output;
}

static PyObject *FastCall_call(PyObject *bound, PyObject *const *args, size_t count, PyObject *keywords)
{
    FastCall *self = (FastCall *)bound;
    PyObject *state = self->state, *module = self->module, *stored = self->stored;
    int is_fast = is_eager(PyTuple_GET_ITEM(state, CURRENT_CALLBACK));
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
                   && Py_IS_TYPE(PyTuple_GET_ITEM(state, SITES), &SitesType)
                   && Py_IS_TYPE(PyTuple_GET_ITEM(state, NOTE_LOG), &NoteLogType);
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
           && (is_cpu_name = PyUnicode_InternFromString("is_cpu"))
           && (call_impl_name = PyUnicode_InternFromString("_call_impl"));
}
