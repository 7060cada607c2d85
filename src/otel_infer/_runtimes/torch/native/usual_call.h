#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

int prepare_usual_calls(void);

/* What to call in place of `interceptor` bound to `module`. `usual` is `Outermost.usual`, and
 * `stored` is what PyTorch keeps in the module's slot. */
PyObject *usual_call(PyObject *usual, PyObject *interceptor, PyObject *module, PyObject *stored);
