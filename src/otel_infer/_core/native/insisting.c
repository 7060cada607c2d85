/* Finishes a clean-up that a signal handler's exception cuts short. */
#include "core.h"

static PyObject *insist(PyObject *method, PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *result = PyObject_Vectorcall(method, arguments, (size_t)count, NULL);
    if (result != NULL)
        return result;
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    result = PyObject_Vectorcall(method, arguments, (size_t)count, NULL);
    if (result != NULL) {
        Py_DECREF(result);
        PyErr_Restore(kind, error, traceback);
    } else { /* The later exception takes the place of the first, as it would in Python. */
        Py_XDECREF(kind);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
    return NULL;
}

static PyMethodDef definition = {"insist", (PyCFunction)(void (*)(void))insist, METH_FASTCALL, NULL};

PyObject *insisting(PyObject *Py_UNUSED(module), PyObject *method)
{
    PyObject *function = PyCFunction_New(&definition, method);
    if (function != NULL)
        Py_SETREF(function, PyInstanceMethod_New(function));
    return function;
}
