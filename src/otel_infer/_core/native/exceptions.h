/* Holds an exception while more code runs, as an `except` block that ends in `raise` does. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Takes the exception that is set, with its traceback. */
static inline PyObject *caught(void)
{
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback != NULL)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(kind);
    Py_XDECREF(traceback);
    return error;
}

/* Takes the reference. If a later exception is set, `error` becomes its context instead. */
static inline PyObject *raise_again(PyObject *error)
{
    if (PyErr_Occurred()) {
        PyObject *later = caught();
        if (later != error)
            PyException_SetContext(later, Py_NewRef(error));
        Py_SETREF(error, later);
    }
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return NULL;
}
