/* One model's submodules, by their addresses. It replaces two dicts, which miss the caches at each call. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>

typedef struct Site {
    PyObject *module; /* only an address, which is no module's once its own has died */
    PyObject *reference, *interceptor, *job;
    struct Site *next; /* the one that was called after it the last time */
    PyObject *next_job; /* that one's, to be loaded along with it */
    int64_t typical_ns; /* of its long calls */
} Site;

extern PyTypeObject SitesType;

/* Returns a module's site in a `Sites`, or NULL. It lasts as long as that does. */
Site *find_site(PyObject *sites, PyObject *module);
/* Notes that a site is being called. */
void enter_site(PyObject *sites, Site *site);
