/* The C core. twin/ documents each function, and gives the same results. */
#ifndef OTEL_INFER_CORE_H
#define OTEL_INFER_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

/* The layout of _records.ENTRY. */
typedef struct {
    int64_t start;
    int64_t end;
    int32_t parent;
    uint32_t thread;
} Entry;

#define NO_PARENT (-1)

extern PyTypeObject BypassType, RecorderType, StopwatchType;

PyObject *encode_otlp(PyObject *module, PyObject *args);
PyObject *encode_chrome(PyObject *module, PyObject *args);
PyObject *skim_profile(PyObject *module, PyObject *content);

#endif
