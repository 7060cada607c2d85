/* A tensor's memory is read at the offsets that layout.py has found in a real one. */
#include "tensors.h"

#define CPU 0 /* c10::DeviceType */

static struct {
    Py_ssize_t pointer, sizes;
    unsigned long long vtable; /* A nested, sparse or batched tensor has another, and may answer by itself. */
    PyObject *tensor_type, *parameter_type, *dtypes, *owner; /* The first three are borrowed from the last. */
} layout;

PyObject *set_tensor_layout(PyObject *Py_UNUSED(module), PyObject *found)
{
    if (!PyArg_ParseTuple(found, "nnKOOO!", &layout.pointer, &layout.sizes, &layout.vtable, &layout.tensor_type,
                          &layout.parameter_type, &PyTuple_Type, &layout.dtypes))
        return layout.tensor_type = layout.parameter_type = NULL;
    Py_XSETREF(layout.owner, Py_NewRef(found));
    Py_RETURN_NONE;
}

const TensorSizes *sizes_on_cpu(PyObject *tensor, PyObject **dtype)
{
    int is_plain = (PyObject *)Py_TYPE(tensor) == layout.tensor_type || (PyObject *)Py_TYPE(tensor) == layout.parameter_type;
    const char *native = is_plain ? *(const char **)((char *)tensor + layout.pointer) : NULL;
    if (native == NULL || *(const uintptr_t *)native != layout.vtable)
        return NULL;
    const TensorSizes *sizes = (const TensorSizes *)(native + layout.sizes);
    if (sizes->device_type != CPU || sizes->rank > MAX_INLINE_RANK || sizes->scalar_type >= PyTuple_GET_SIZE(layout.dtypes))
        return NULL;
    return (*dtype = PyTuple_GET_ITEM(layout.dtypes, sizes->scalar_type)) == Py_None ? NULL : sizes;
}
