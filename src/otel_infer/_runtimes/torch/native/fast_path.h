/* The fast path for the usual call of a submodule, which bypass.c hands to `Module.__call__`. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

int init_fast_path(void);

/* Returns what to call in place of `interceptor` bound to `module`. `state` is
 * `OutermostCall.fast_path`, and `stored` is what PyTorch keeps in the module's slot. */
PyObject *new_fast_call(PyObject *state, PyObject *interceptor, PyObject *module, PyObject *stored);
