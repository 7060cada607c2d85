/* A run's native buffer as a Python object, which gives its memory back when it is freed. */
#include "core.h"

PyObject *new_buffer(int is_throttled)
{
    Buffer *self = (Buffer *)BufferType.tp_alloc(&BufferType, 0);
    if (self != NULL && (self->handle = buffer_open()) == 0) {
        Py_CLEAR(self);
        PyErr_SetString(PyExc_MemoryError, "too many runs are being recorded at once");
    } else if (self != NULL && is_throttled) {
        buffer_throttle(self->handle);
    }
    return (PyObject *)self;
}

static PyObject *Buffer_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int is_throttled = 0;
    return PyArg_ParseTuple(args, "|p", &is_throttled) ? new_buffer(is_throttled) : NULL;
}

Contents buffer_contents(PyObject *buffer)
{
    Buffer *self = (Buffer *)buffer;
    if (self->handle)
        self->contents = buffer_close(self->handle);
    self->handle = 0;
    return self->contents;
}

Entry *buffer_copy(Contents contents, uint32_t **ids, Note *notes)
{
    Entry *entries = PyMem_Malloc(contents.count * (sizeof(Entry) + sizeof(uint32_t) + 1));
    if (entries == NULL)
        return (Entry *)PyErr_NoMemory();
    *ids = (uint32_t *)(entries + contents.count);
    if (buffer_read(contents, entries, *ids, (char *)(*ids + contents.count), notes) == 0)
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
    return Py_BuildValue("II", (unsigned)contents.count, (unsigned)contents.dropped);
}

/* Returns a tuple of the threads' ids, and replaces each entry's id with its index there. */
static PyObject *number_threads(Entry *entries, uint32_t count)
{
    PyObject *indexes = PyDict_New();
    for (uint32_t at = 0, id = 0, index = 0; indexes != NULL && at < count; at++) {
        if (entries[at].thread != id) {
            PyObject *key = PyLong_FromUnsignedLong(id = entries[at].thread);
            PyObject *next = PyLong_FromSsize_t(PyDict_GET_SIZE(indexes));
            PyObject *known = key && next ? PyDict_SetDefault(indexes, key, next) : NULL;
            if (known == NULL)
                Py_CLEAR(indexes);
            else
                index = (uint32_t)PyLong_AsUnsignedLong(known);
            Py_XDECREF(key);
            Py_XDECREF(next);
        }
        entries[at].thread = index;
    }
    if (indexes != NULL)
        Py_SETREF(indexes, PySequence_Tuple(indexes));
    return indexes;
}

/* Converts the notes to bytes objects. A loop repeats its notes, so recent ones are shared. */
static PyObject *notes_as_tuple(const Note *notes, const uint32_t *ids, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count), *recent[64] = {NULL};
    for (Py_ssize_t at = 0; tuple != NULL && at < count; at++) {
        Note note = notes[at];
        PyObject **known = &recent[ids[at] % 64], *item;
        if (note.bytes == NULL)
            item = Py_NewRef(Py_None);
        else if (*known && PyBytes_GET_SIZE(*known) == note.size && !memcmp(PyBytes_AS_STRING(*known), note.bytes, note.size))
            item = Py_NewRef(*known);
        else
            item = *known = PyBytes_FromStringAndSize(note.bytes, note.size);
        if (item == NULL)
            Py_CLEAR(tuple);
        else
            PyTuple_SET_ITEM(tuple, at, item);
    }
    return tuple;
}

static int is_nested_properly(const Entry *entries, Py_ssize_t count, Entry run)
{
    for (const Entry *entry = entries; entry < entries + count; entry++) {
        const Entry *parent = entry->parent == NO_PARENT ? &run : &entries[entry->parent];
        if (entry->start < parent->start || entry->end > parent->end)
            return 0;
    }
    return 1;
}

/* Returns a key that runs with the same jobs share: the ids, and then each note after its size. */
static PyObject *fingerprint(const uint32_t *ids, const Note *notes, Py_ssize_t count)
{
    size_t size = (size_t)count * 2 * sizeof(uint32_t);
    for (Py_ssize_t at = 0; at < count; at++)
        size += notes[at].size;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (bytes == NULL)
        return NULL;
    char *out = (char *)memcpy(PyBytes_AS_STRING(bytes), ids, (size_t)count * sizeof *ids) + (size_t)count * sizeof *ids;
    for (const Note *note = notes; note < notes + count; out += sizeof(uint32_t) + note++->size) {
        memcpy(out, &note->size, sizeof(uint32_t));
        if (note->size)
            memcpy(out + sizeof(uint32_t), note->bytes, note->size);
    }
    return bytes;
}

static PyObject *Buffer_read(PyObject *self, PyObject *args)
{
    long long start_ns, end_ns;
    int is_split = 1;
    if (!PyArg_ParseTuple(args, "LL|p", &start_ns, &end_ns, &is_split))
        return NULL;
    Contents contents = buffer_contents(self);
    Py_ssize_t count = contents.count;
    uint32_t *ids = NULL;
    Note *notes = PyMem_New(Note, count);
    Entry *entries = notes == NULL ? (Entry *)PyErr_NoMemory() : buffer_copy(contents, &ids, notes);
    PyObject *threads = entries == NULL ? NULL : number_threads(entries, contents.count), *result = NULL;
    if (threads != NULL)
        result = Py_BuildValue("y#Ny#Ny#N", ids, count * (Py_ssize_t)sizeof *ids,
                               is_split ? notes_as_tuple(notes, ids, count) : fingerprint(ids, notes, count), entries,
                               count * (Py_ssize_t)sizeof *entries, threads, (char *)(ids + count), count,
                               PyBool_FromLong(is_nested_properly(entries, count, (Entry){start_ns, end_ns, 0, 0})));
    PyMem_Free(entries);
    PyMem_Free(notes);
    return result;
}

PyObject *are_buffers_scarce(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(buffers_are_scarce());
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
    {"handle", (PyCFunction)Buffer_handle, METH_NOARGS, NULL},
    {"close", (PyCFunction)Buffer_close, METH_NOARGS, NULL},
    {"read", (PyCFunction)Buffer_read, METH_VARARGS, NULL},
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
