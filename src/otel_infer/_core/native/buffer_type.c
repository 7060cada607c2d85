/* A run's native buffer as a Python object, which gives its memory back when it is freed. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    otel_infer_buffer handle; /* 0 once closed */
    Contents contents;
} Buffer;

static PyObject *Buffer_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    Buffer *self = (Buffer *)type->tp_alloc(type, 0);
    if (self != NULL && (self->handle = buffer_open()) == 0) {
        Py_CLEAR(self);
        PyErr_SetString(PyExc_MemoryError, "too many runs are being recorded at once");
    }
    return (PyObject *)self;
}

Contents buffer_contents(PyObject *buffer)
{
    Buffer *self = (Buffer *)buffer;
    if (self->handle)
        self->contents = buffer_close(self->handle);
    self->handle = 0;
    return self->contents;
}

Entry *buffer_copy(Contents contents, uint32_t **ids)
{
    Entry *entries = PyMem_Malloc(contents.count * (sizeof(Entry) + sizeof(uint32_t) + 1));
    if (entries == NULL)
        return (Entry *)PyErr_NoMemory();
    *ids = (uint32_t *)(entries + contents.count);
    if (buffer_read(contents, entries, *ids, (char *)(*ids + contents.count)) == 0)
        return entries;
    PyMem_Free(entries);
    return (Entry *)PyErr_NoMemory();
}

static void Buffer_dealloc(PyObject *self)
{
    buffer_recycle(buffer_contents(self));
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Buffer_handle(Buffer *self, PyObject *Py_UNUSED(none))
{
    return PyLong_FromUnsignedLongLong(self->handle);
}

static PyObject *Buffer_close(PyObject *self, PyObject *Py_UNUSED(none))
{
    Contents contents = buffer_contents(self);
    return PyLong_FromUnsignedLongLong((uint64_t)contents.count + contents.dropped);
}

/* Puts each thread's place in the returned tuple where the entries have its id. */
static PyObject *number_threads(Entry *entries, uint32_t count)
{
    PyObject *places = PyDict_New();
    for (uint32_t at = 0, id = 0, place = 0; places != NULL && at < count; at++) {
        if (entries[at].thread != id) {
            PyObject *key = PyLong_FromUnsignedLong(id = entries[at].thread);
            PyObject *next = PyLong_FromSsize_t(PyDict_GET_SIZE(places));
            PyObject *known = key && next ? PyDict_SetDefault(places, key, next) : NULL;
            if (known == NULL)
                Py_CLEAR(places);
            else
                place = (uint32_t)PyLong_AsUnsignedLong(known);
            Py_XDECREF(key);
            Py_XDECREF(next);
        }
        entries[at].thread = place;
    }
    if (places != NULL)
        Py_SETREF(places, PySequence_Tuple(places));
    return places;
}

static PyObject *Buffer_read(PyObject *self, PyObject *Py_UNUSED(none))
{
    Contents contents = buffer_contents(self);
    Py_ssize_t count = contents.count;
    uint32_t *jobs = NULL;
    Entry *entries = buffer_copy(contents, &jobs);
    if (entries == NULL)
        return NULL;
    char *outcomes = (char *)(jobs + count);
    PyObject *threads = number_threads(entries, contents.count);
    PyObject *result = Py_BuildValue("y#y#Ny#I", jobs, count * (Py_ssize_t)sizeof(uint32_t), entries,
                                     count * (Py_ssize_t)sizeof(Entry), threads, outcomes, count,
                                     (unsigned)contents.dropped);
    PyMem_Free(entries);
    return result;
}

PyObject *make_current(PyObject *Py_UNUSED(module), PyObject *handle)
{
    otel_infer_buffer buffer = PyLong_AsUnsignedLongLong(handle);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(buffer_make_current(buffer));
}

PyObject *describe_job(PyObject *Py_UNUSED(module), PyObject *id)
{
    const Description *found = registered_job((uint32_t)PyLong_AsUnsignedLongMask(id));
    if (PyErr_Occurred())
        return NULL;
    return found == NULL ? Py_NewRef(Py_None) : PyBytes_FromStringAndSize(found->bytes, (Py_ssize_t)found->length);
}

static PyMethodDef methods[] = {
    {"handle", (PyCFunction)Buffer_handle, METH_NOARGS, "What a hook writes to: an otel_infer_buffer."},
    {"close", (PyCFunction)Buffer_close, METH_NOARGS, "Stop recording. Returns how many jobs began."},
    {"read", (PyCFunction)Buffer_read, METH_NOARGS,
     "Close it, and return the jobs' 32-bit ids, their packed entries, the threads' ids, a byte\n"
     "for each job (1 if it failed, 2 if it was left open), and how many were dropped."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject BufferType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.Buffer",
    .tp_basicsize = sizeof(Buffer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Buffer_new,
    .tp_dealloc = (destructor)Buffer_dealloc,
    .tp_methods = methods,
};
