/* Finishes a clean-up that a signal handler's exception cuts short. No handler runs inside C. */
#include "core.h"
#include "exceptions.h"

static PyObject *call_with_retry(PyObject *method, PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *result = PyObject_Vectorcall(method, arguments, (size_t)count, NULL);
    if (result != NULL)
        return result;
    PyObject *error = caught();
    Py_XDECREF(PyObject_Vectorcall(method, arguments, (size_t)count, NULL));
    return raise_again(error);
}

static PyMethodDef definition = {"retrying", (PyCFunction)(void (*)(void))call_with_retry, METH_FASTCALL, NULL};

PyObject *retry_if_interrupted(PyObject *Py_UNUSED(module), PyObject *method)
{
    PyObject *function = PyCFunction_New(&definition, method);
    if (function != NULL)
        Py_SETREF(function, PyInstanceMethod_New(function));
    return function;
}
