#include "notes.h"
#include "tensors.h"

#define MAX_WORDS 2048 /* of one call's inputs, or of its output */
#define MAX_LOG_WORDS (1 << 22)
#define FIRST_LOG_WORDS 4096

/* The log is a series of these, each followed by its words. An output's comes after its inputs'. */
typedef struct {
    int64_t count;
    int64_t inputs, index, job; /* only of an output: where its inputs are, its call's index and its job's address */
} Header;
#define HEADER_WORDS ((Py_ssize_t)(sizeof(Header) / sizeof(int64_t)))

typedef struct {
    PyObject_HEAD
    PyObject *sites;
    int64_t *words;
    Py_ssize_t count, allocated, calls;
} NoteLog;

/* The types and shapes of a call's tensors, as shapes.py decodes them. */
typedef struct {
    PyObject *state;
    int64_t *words;
    Py_ssize_t count;
    int is_late; /* True for inputs that are read after a call, which may have changed a list or a dict. */
} Note;

static PyObject *parameters_name, *dtype_name, *shape_name;

static int add_word(Note *note, int64_t word)
{
    if (note->count == MAX_WORDS)
        return 0;
    note->words[note->count++] = word;
    return 1;
}

/* It asks nothing under a mode, since the program's own code would then run. */
static int ask_tensor(Note *note, PyObject *tensor)
{
    if (is_same(PyObject_CallNoArgs(PyTuple_GET_ITEM(note->state, HAS_MODE)), Py_False) != 1)
        return 0;
    PyObject *dtype = PyObject_GetAttr(tensor, dtype_name);
    PyObject *shape = dtype == NULL ? NULL : PyObject_GetAttr(tensor, shape_name);
    int ok = shape != NULL && PyTuple_Check(shape) && add_word(note, (intptr_t)dtype)
             && add_word(note, PyTuple_GET_SIZE(shape));
    for (Py_ssize_t axis = 0; ok && axis < PyTuple_GET_SIZE(shape); axis++) {
        PyObject *length = PyTuple_GET_ITEM(shape, axis);
        ok = PyLong_CheckExact(length) && add_word(note, PyLong_AsLongLong(length));
    }
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
    return ok;
}

static int add_tensor(Note *note, PyObject *tensor)
{
    PyObject *dtype;
    const TensorSizes *sizes = sizes_on_cpu(tensor, &dtype);
    if (sizes == NULL)
        return ask_tensor(note, tensor);
    size_t rank = Py_MIN(sizes->rank, MAX_INLINE_RANK); /* Another thread may be resizing it. */
    int ok = add_word(note, (intptr_t)dtype) && add_word(note, (int64_t)rank);
    for (size_t axis = 0; ok && axis < rank; axis++)
        ok = add_word(note, sizes->lengths[axis]);
    return ok;
}

/* Adds the tensors that `tensors_in` would find, but fails at a subclass, whose own code would run. */
static int add_value(Note *note, PyObject *value, int levels)
{
    PyObject *state = note->state, *type = (PyObject *)Py_TYPE(value), *item;
    if (value == Py_None)
        return 1;
    int is_plain = type == PyTuple_GET_ITEM(state, TENSOR) || type == PyTuple_GET_ITEM(state, PARAMETER);
    int ok = 1, is_user_dict = !is_plain && PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(state, USER_DICT));
    Py_INCREF(value); /* An allocation can run code that changes the container which holds it. */
    if (is_plain) {
        ok = add_tensor(note, value);
    } else if (PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(state, TENSOR))) {
        ok = 0;
    } else if (note->is_late && (PyList_Check(value) || PyDict_Check(value) || is_user_dict)) {
        ok = 0;
    } else if (levels && (PyTuple_Check(value) || PyList_Check(value))) {
        for (Py_ssize_t at = 0; ok && at < Py_MIN(PySequence_Fast_GET_SIZE(value), MAX_ITEMS); at++)
            ok = add_value(note, PySequence_Fast_GET_ITEM(value, at), levels - 1);
    } else if (levels && PyDict_Check(value)) {
        for (Py_ssize_t at = 0, seen = 0; ok && seen++ < MAX_ITEMS && PyDict_Next(value, &at, NULL, &item);)
            ok = add_value(note, item, levels - 1);
    } else if (levels && is_user_dict) {
        PyObject *dict = PyObject_GenericGetDict(value, NULL);
        item = dict == NULL ? NULL : PyDict_GetItemString(dict, "data");
        ok = item != NULL && PyDict_Check(item) && add_value(note, item, levels);
        Py_XDECREF(dict);
    }
    Py_DECREF(value);
    return ok;
}

/* Adds a module's first weight, so that a call's note changes if they are replaced. */
static int add_weight(Note *note, PyObject *module)
{
    PyObject *dict = PyObject_GenericGetDict(module, NULL), *first = Py_None;
    PyObject *weights = dict == NULL ? NULL : PyDict_GetItem(dict, parameters_name);
    Py_ssize_t at = 0;
    if (weights != NULL && PyDict_Check(weights))
        PyDict_Next(weights, &at, NULL, &first);
    int ok = dict != NULL && add_value(note, first, 0) && add_word(note, 0);
    Py_XDECREF(dict);
    return ok;
}

/* Ends a note and adds it to the log, if it is whole and there is room. Returns where. */
static Py_ssize_t append(Note *note, int is_whole, Header header)
{
    NoteLog *self = (NoteLog *)PyTuple_GET_ITEM(note->state, NOTE_LOG);
    is_whole = is_whole && !PyErr_Occurred() && add_word(note, 0);
    PyErr_Clear(); /* A nested tensor has no shape. */
    Py_ssize_t at = self->count, end = at + HEADER_WORDS + note->count;
    if (!is_whole || end > MAX_LOG_WORDS)
        return NOT_NOTED;
    if (end > self->allocated) {
        Py_ssize_t larger = Py_MAX(2 * self->allocated, FIRST_LOG_WORDS);
        int64_t *moved = PyMem_Realloc(self->words, (size_t)larger * sizeof *moved);
        if (moved == NULL)
            return NOT_NOTED;
        self->words = moved, self->allocated = larger;
    }
    header.count = note->count;
    memcpy(self->words + at, &header, sizeof header);
    memcpy(self->words + at + HEADER_WORDS, note->words, (size_t)note->count * sizeof *note->words);
    self->count = end;
    return at;
}

/* These two are not inlined, even as they are linked, so that a deep recursion of modules does not hold their
 * arrays on the stack. */
Py_NO_INLINE Py_ssize_t note_inputs(PyObject *state, PyObject *module, PyObject *const *values, Py_ssize_t count,
                                    int is_late)
{
    int64_t words[MAX_WORDS];
    Note note = {state, words, 0, is_late};
    int ok = add_weight(&note, module);
    for (Py_ssize_t at = 0; ok && at < count; at++)
        ok = add_value(&note, values[at], MAX_LEVELS - 2);
    return append(&note, ok, (Header){0});
}

Py_NO_INLINE void note_output(PyObject *state, Py_ssize_t inputs, Py_ssize_t index, PyObject *job, PyObject *output)
{
    int64_t words[MAX_WORDS];
    Note note = {state, words, 0, 0};
    append(&note, add_value(&note, output, MAX_LEVELS), (Header){0, inputs, index, (intptr_t)job});
}

Py_ssize_t next_call_index(PyObject *log)
{
    return ((NoteLog *)log)->calls++;
}

static PyObject *NoteLog_next(PyObject *self)
{
    return PyLong_FromSsize_t(next_call_index(self));
}

static PyObject *bytes_of(const int64_t *words, int64_t count)
{
    return PyBytes_FromStringAndSize((const char *)words, (Py_ssize_t)((size_t)count * sizeof *words));
}

static PyObject *NoteLog_key(NoteLog *self, PyObject *Py_UNUSED(none))
{
    return bytes_of(self->words, self->count);
}

static Header header_at(NoteLog *self, int64_t at)
{
    Header header;
    return memcpy(&header, self->words + at, sizeof header), header;
}

static PyObject *NoteLog_notes(NoteLog *self, PyObject *Py_UNUSED(none))
{
    PyObject *notes = PyList_New(0);
    for (int64_t at = 0; notes != NULL && at < self->count; at += HEADER_WORDS + header_at(self, at).count) {
        Header output = header_at(self, at);
        if (!output.job)
            continue;
        PyObject *note = bytes_of(self->words + output.inputs + HEADER_WORDS, header_at(self, output.inputs).count);
        PyBytes_ConcatAndDel(&note, bytes_of(self->words + at + HEADER_WORDS, output.count));
        PyObject *item = Py_BuildValue("L(ON)", (long long)output.index, (PyObject *)(intptr_t)output.job, note);
        if (item == NULL || PyList_Append(notes, item) < 0)
            Py_CLEAR(notes);
        Py_XDECREF(item);
    }
    return notes;
}

PyObject *new_note_log(PyObject *sites)
{
    NoteLog *self = (NoteLog *)NoteLogType.tp_alloc(&NoteLogType, 0);
    if (self != NULL)
        self->sites = Py_NewRef(sites);
    return (PyObject *)self;
}

static PyObject *NoteLog_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *sites;
    return PyArg_ParseTuple(args, "O", &sites) ? new_note_log(sites) : NULL;
}

/* Nothing that its sites refer to holds it once its run has ended, so it is in no cycle to collect. */
static void NoteLog_dealloc(NoteLog *self)
{
    Py_DECREF(self->sites);
    PyMem_Free(self->words);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"key", (PyCFunction)NoteLog_key, METH_NOARGS, "Return bytes that logs with the same notes share."},
    {"notes", (PyCFunction)NoteLog_notes, METH_NOARGS, "Return the items of `Notes`, for the calls that have ended."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject NoteLogType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._runtimes.torch._bypass.NoteLog",
    .tp_basicsize = sizeof(NoteLog),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = NoteLog_new,
    .tp_dealloc = (destructor)NoteLog_dealloc,
    .tp_iternext = NoteLog_next,
    .tp_methods = methods,
};

int init_notes(void)
{
    return (parameters_name = PyUnicode_InternFromString("_parameters")) && (dtype_name = PyUnicode_InternFromString("dtype"))
           && (shape_name = PyUnicode_InternFromString("shape"));
}
