/* One model's submodules, by their addresses. It replaces two dicts, which miss the caches at each call. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

typedef struct Site {
    PyObject *module; /* only an address, which another object may have taken since */
    PyObject *reference, *interceptor, *job;
    struct Site *next; /* the one that was called after it the last time */
    double typical_ns; /* of its long calls */
} Site;

extern PyTypeObject SitesType;

/* Returns a module's site in a `Sites`, or NULL. It lasts as long as that does. */
Site *find_site(PyObject *sites, PyObject *module);
/* Notes that a site is being called, and starts to load the one that is likely to come next. */
void enter_site(PyObject *sites, Site *site);
