/* The fast paths: for the usual call of a submodule, which bypass.c hands to `Module.__call__`, and of a model. */
#pragma once
#include "sites.h"

/* The items of the `state` tuple, which `_prepare_jobs` in calls.py makes for each run. The last are `_OF_TORCH`. */
enum {
    SITES, RECORDER, BEGIN, END, FAIL, NOTE_LOG, IS_PICKED, CHECKS_DEVICES, CURRENT_CALLBACK,
    HAS_MODE, TENSOR, PARAMETER, USER_DICT, STATE_SIZE
};
enum { MAX_ITEMS = 256, MAX_LEVELS = 4 }; /* as in shapes.py */

/* Says whether `value` is `expected`, and releases it. Returns -1 on an error. */
static inline int is_same(PyObject *value, PyObject *expected)
{
    int result = value == NULL ? -1 : value == expected;
    Py_XDECREF(value);
    return result;
}

int init_fast_path(void);
/* Given the parts, returns the C versions of `_call_outermost`, and of `Interceptor.__call__` for an outermost call. */
PyObject *outermost_callers(PyObject *module, PyObject *parts);
/* Says whether a module's first weight, or if it declares none its first argument, is on the CPU. -1 on an error. */
int runs_on_cpu(PyObject *const *of_torch, PyObject *module, PyObject *const *args, Py_ssize_t count);

/* Returns the module's site, or NULL if its call cannot take the fast path. `state` is `OutermostCall.fast_path`. */
Site *site_in(PyObject *state, PyObject *module);
/* Returns what to call in place of the site's interceptor. `stored` is what PyTorch keeps in the module's slot. */
PyObject *new_fast_call(PyObject *state, Site *site, PyObject *module, PyObject *stored);
