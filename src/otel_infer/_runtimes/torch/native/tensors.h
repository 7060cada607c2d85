/* Reads a plain tensor on the CPU from its memory. Asking PyTorch takes microseconds with cold caches. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>

#define MAX_INLINE_RANK 5

/* The part of c10::TensorImpl that begins with its sizes. layout.py finds where that lies. */
typedef struct {
    size_t rank;
    int64_t lengths[MAX_INLINE_RANK], strides[MAX_INLINE_RANK], storage_offset, elements;
    uint16_t scalar_type;
    int8_t device_type;
} TensorSizes;

/* Takes the `Layout` that layout.py has found. */
PyObject *set_tensor_layout(PyObject *module, PyObject *layout);
/* Returns the sizes of a plain tensor on the CPU, and borrows its dtype. NULL if PyTorch must be asked. */
const TensorSizes *sizes_on_cpu(PyObject *tensor, PyObject **dtype);
