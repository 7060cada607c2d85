/* Times an eager submodule on the CPU as `Interceptor.__call__` in calls.py would, and leaves any
 * other call to that. After each operator the caches are cold, and Python takes 6 us over it. */
#include "usual_call.h"
#include "exceptions.h"

#include <stddef.h>

enum { JOBS, BEGIN, END, FAIL, CURRENT_CALLBACK, HAS_MODE, TENSOR, PARAMETER, FIELDS };

/* It lives only for one call, so it is in no cycle that needs collecting. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *usual, *interceptor, *module, *stored;
} UsualCall;

static PyObject *parameters_name, *is_cpu_name, *call_impl_name;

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

static PyObject *timed(PyObject *bound, PyObject *const *args, size_t count, PyObject *keywords)
{
    UsualCall *self = (UsualCall *)bound;
    PyObject *usual = self->usual, *module = self->module, *interceptor = self->interceptor, *stored = self->stored;
    int is_usual = is(PyObject_CallNoArgs(PyTuple_GET_ITEM(usual, CURRENT_CALLBACK)), Py_None);
    if (is_usual == 1)
        is_usual = runs_on_cpu(usual, module, args, PyVectorcall_NARGS(count));
    PyObject *job = is_usual == 1 ? PyDict_GetItemWithError(PyTuple_GET_ITEM(usual, JOBS), interceptor) : NULL;
    if (PyErr_Occurred())
        return NULL;
    Py_XINCREF(job);
    PyObject *call = job == NULL         ? PyMethod_New(interceptor, module)
                     : stored == Py_None ? PyObject_GetAttr(module, call_impl_name)
                                         : Py_NewRef(stored);
    PyObject *output = NULL;
    if (call != NULL && (job == NULL || tell(usual, BEGIN, job)))
        output = PyObject_Vectorcall(call, args, count, keywords);
    if (call != NULL && job != NULL) {
        if (output == NULL)
            fail(usual, job);
        else if (!tell(usual, END, job))
            Py_CLEAR(output);
    }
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
    if (!PyTuple_Check(usual) || PyTuple_GET_SIZE(usual) != FIELDS || !PyDict_Check(PyTuple_GET_ITEM(usual, JOBS)))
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
           && (is_cpu_name = PyUnicode_InternFromString("is_cpu"))
           && (call_impl_name = PyUnicode_InternFromString("_call_impl"));
}
