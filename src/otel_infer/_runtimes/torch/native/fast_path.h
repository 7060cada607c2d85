/* The fast path for the usual call of a submodule, which bypass.c hands to `Module.__call__`. */
#pragma once
#include "sites.h"

int init_fast_path(void);

/* Returns the module's site, or NULL if its call cannot take the fast path. `state` is `OutermostCall.fast_path`. */
Site *site_in(PyObject *state, PyObject *module);
/* Returns what to call in place of the site's interceptor. `stored` is what PyTorch keeps in the module's slot. */
PyObject *new_fast_call(PyObject *state, Site *site, PyObject *module, PyObject *stored);
