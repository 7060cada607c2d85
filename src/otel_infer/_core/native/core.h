/* The C core. twin/ documents each function, and gives the same results. */
#ifndef OTEL_INFER_CORE_H
#define OTEL_INFER_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "buffer.h"

extern PyTypeObject BufferType, GaugeType, JobSharesType, RecorderType, StopwatchType;

static inline Entry entry_at(PyObject *entries, Py_ssize_t index)
{
    Entry entry;
    memcpy(&entry, PyBytes_AS_STRING(entries) + (size_t)index * sizeof(Entry), sizeof(Entry));
    return entry;
}

/* Closes a Buffer, if it is still open. */
Contents buffer_contents(PyObject *buffer);
/* One block to give to PyMem_Free: the entries, then their jobs' ids, then their outcomes. */
Entry *buffer_copy(Contents contents, uint32_t **ids);

PyObject *make_current(PyObject *module, PyObject *handle);
PyObject *describe_job(PyObject *module, PyObject *id);
PyObject *on_collection(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *read_counters(PyObject *module, PyObject *path);
PyObject *insisting(PyObject *module, PyObject *method);
PyObject *encode_otlp(PyObject *module, PyObject *args);
PyObject *encode_chrome(PyObject *module, PyObject *args);

#endif
