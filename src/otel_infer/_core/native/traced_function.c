/* A method of which each call is a run. `TracedModel.wrap` makes it. */
#include "exceptions.h"
#include "run.h"

#define MIN_MASK_TOKENS 64 /* as in _model/symptoms.py */

#define NAMES(X) X(append) X(shape) X(attention_mask) X(input_ids) X(padding)
static struct {
    NAMES(DECLARE)
} names;

int intern_function_names(void)
{
    return NAMES(INTERN) 1 ? 0 : -1;
}

#define FUNCTION_OBJECTS(X)                                                                        \
    X(function) X(run_type) X(spec) X(source) X(current_run) X(find_shapes) X(feed_name) X(inputs) X(symptoms)
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    FUNCTION_OBJECTS(DECLARE)
    PyObject *dict, *latest_shapes;
    Py_ssize_t feed_position;
    int takes_buffer;
} TracedFunction;

static PyObject *find_feed(TracedFunction *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    if (self->feed_position < 0 || self->feed_position < count)
        return self->feed_position < 0 ? NULL : arguments[self->feed_position];
    for (Py_ssize_t at = 0; keywords != NULL && at < PyTuple_GET_SIZE(keywords); at++)
        if (PyUnicode_Compare(PyTuple_GET_ITEM(keywords, at), self->feed_name) == 0)
            return arguments[count + at];
    return NULL;
}

/* How NumPy's arrays begin. Its ABI has fixed this since version 1.7. */
typedef struct {
    PyObject_HEAD
    const char *data;
    int rank;
    Py_intptr_t *lengths, *strides;
    PyObject *base;
    struct {
        PyObject_HEAD
        PyTypeObject *scalar;
        char kind;
    } *type;
    int flags;
} NumpyArray;

static int is_contiguous_array(PyObject *value)
{
    return strcmp(Py_TYPE(value)->tp_name, "numpy.ndarray") == 0 && ((NumpyArray *)value)->flags & 1;
}

/* Does what `Symptoms.note_inputs` does with a mask. */
static void note_mask(TracedFunction *self, PyObject *feed)
{
    PyObject *found = PyDict_GetItem(feed, names.attention_mask), *ids = PyDict_GetItem(feed, names.input_ids);
    NumpyArray *mask = (NumpyArray *)found;
    if (mask == NULL || !is_contiguous_array(found) || mask->rank != 2 || mask->lengths[1] < 2
        || mask->lengths[0] * mask->lengths[1] < MIN_MASK_TOKENS || !memchr("biu", mask->type->kind, 3))
        return;
    if (ids != NULL && is_contiguous_array(ids)
        && (((NumpyArray *)ids)->rank != 2 || ((NumpyArray *)ids)->lengths[1] != mask->lengths[1]))
        return;
    Py_ssize_t tokens = mask->lengths[0] * mask->lengths[1], width = mask->strides[1], real = 0;
    for (const char *item = mask->data; item < mask->data + tokens * width; item += width)
        real += item[0] || item[width - 1];
    PyObject *note = Py_BuildValue("LO(nn)", (long long)now_ns(), names.padding, real, tokens);
    if (note == NULL || !succeeded(PyObject_CallMethodOneArg(self->symptoms, names.append, note)))
        PyErr_Clear();
    Py_XDECREF(note);
}

/* Says whether an input has this name and shape. */
static int matches(PyObject *named, PyObject *name, const NumpyArray *array)
{
    PyObject *shape = PyTuple_GET_ITEM(named, 1);
    int is_same = PyTuple_GET_ITEM(named, 0) == name && PyTuple_GET_SIZE(shape) == array->rank;
    for (int axis = 0; is_same && axis < array->rank; axis++)
        is_same = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) == array->lengths[axis];
    return is_same;
}

/* Most models get the same shapes again and again. Sharing them spares the garbage collector. */
static int has_shapes(PyObject *feed, PyObject *shapes)
{
    PyObject *name, *array;
    for (Py_ssize_t at = 0, found = 0; PyDict_Next(feed, &at, &name, &array); found++)
        if (!is_contiguous_array(array) || !matches(PyTuple_GET_ITEM(shapes, found), name, (NumpyArray *)array))
            return 0;
    return 1;
}

/* Reads the shapes in a plain dict that has a contiguous array for each input. Otherwise NULL, with no error. */
static PyObject *shapes_of_feed(TracedFunction *self, PyObject *feed)
{
    int is_whole = feed != NULL && PyDict_CheckExact(feed) && PyDict_GET_SIZE(feed) == PySet_GET_SIZE(self->inputs);
    if (is_whole && self->latest_shapes != NULL && has_shapes(feed, self->latest_shapes))
        return Py_NewRef(self->latest_shapes);
    PyObject *shapes = is_whole ? PyTuple_New(PyDict_GET_SIZE(feed)) : NULL;
    PyObject *name, *array;
    Py_ssize_t found = 0;
    for (Py_ssize_t at = 0; shapes != NULL && found < PyTuple_GET_SIZE(shapes) && PyDict_Next(feed, &at, &name, &array);) {
        if (!PyUnicode_CheckExact(name) || PySet_Contains(self->inputs, name) != 1
            || !is_contiguous_array(array))
            break;
        Py_INCREF(name); /* An allocation can run a finalizer, which could change the dict. */
        Py_INCREF(array);
        PyObject *named = Py_BuildValue("NN", name, PyObject_GetAttr(array, names.shape));
        Py_DECREF(array);
        if (named == NULL)
            break;
        PyTuple_SET_ITEM(shapes, found++, named);
    }
    if (shapes != NULL && found < PyTuple_GET_SIZE(shapes))
        Py_CLEAR(shapes);
    if (shapes != NULL)
        Py_XSETREF(self->latest_shapes, Py_NewRef(shapes));
    PyErr_Clear();
    return shapes;
}

static PyObject *call_with_buffer(TracedFunction *self, PyObject *buffer, PyObject *const *arguments, Py_ssize_t count,
                                  PyObject *keywords)
{
    if (!self->takes_buffer)
        return PyObject_Vectorcall(self->function, arguments, (size_t)count, keywords);
    PyObject *handle = PyLong_FromUnsignedLongLong(IS_SET(buffer) ? ((Buffer *)buffer)->handle : 0);
    PyObject *bound = handle == NULL ? NULL : PyMethod_New(self->function, handle);
    PyObject *result = bound == NULL ? NULL : PyObject_Vectorcall(bound, arguments, (size_t)count, keywords);
    Py_XDECREF(handle);
    Py_XDECREF(bound);
    return result;
}

static PyObject *TracedFunction_call(PyObject *callable, PyObject *const *arguments, size_t flagged_count,
                                     PyObject *keywords)
{
    TracedFunction *self = (TracedFunction *)callable;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Run *outer = (Run *)context_value(self->current_run);
    if (PyObject_TypeCheck((PyObject *)outer, &RunBaseType) && outer->is_open && outer->spec == self->spec)
        return call_with_buffer(self, NULL, arguments, count, keywords); /* One method is calling another. */
    PyObject *feed = find_feed(self, arguments, count, keywords), *shapes = shapes_of_feed(self, feed);
    if (shapes != NULL)
        note_mask(self, feed);
    else if ((shapes = PyObject_Vectorcall(self->find_shapes, arguments, (size_t)count, keywords)) == NULL)
        return NULL;
    Run *run = new_run((PyTypeObject *)self->run_type, self->spec, shapes, self->source);
    Py_DECREF(shapes);
    if (run == NULL)
        return NULL;
    run->target_id = count ? (uintptr_t)arguments[0] : 0;
    PyObject *result = NULL;
    if (start_run(run)) {
        result = call_with_buffer(self, run->buffer, arguments, count, keywords);
        PyObject *error = result == NULL ? caught() : NULL;
        if (!end_run(run, error == NULL ? Py_None : error))
            Py_CLEAR(result);
        if (error != NULL)
            raise_again(error);
    }
    Py_DECREF(run);
    return result;
}

static PyObject *TracedFunction_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    TracedFunction parsed;
    if (!PyArg_ParseTuple(args, "OpO!OOO!OnUO!O", &parsed.function, &parsed.takes_buffer, &PyType_Type, &parsed.run_type,
                          &parsed.spec, &parsed.source, &PyContextVar_Type, &parsed.current_run, &parsed.find_shapes,
                          &parsed.feed_position, &parsed.feed_name, &PyFrozenSet_Type, &parsed.inputs, &parsed.symptoms))
        return NULL;
    if (!PyType_IsSubtype((PyTypeObject *)parsed.run_type, &RunBaseType))
        return PyErr_Format(PyExc_TypeError, "expected a subclass of Run");
    TracedFunction *self = (TracedFunction *)type->tp_alloc(type, 0);
    if (self != NULL) {
        FUNCTION_OBJECTS(COPY)
        self->feed_position = parsed.feed_position;
        self->takes_buffer = parsed.takes_buffer;
        self->call = TracedFunction_call;
    }
    return (PyObject *)self;
}

static PyObject *TracedFunction_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    return IS_SET(instance) ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* There is no tp_clear: only the dict changes, and it can break a cycle itself. */
static int TracedFunction_traverse(TracedFunction *self, visitproc visit, void *arg)
{
    FUNCTION_OBJECTS(VISIT)
    Py_VISIT(self->dict);
    return 0;
}

static void TracedFunction_dealloc(TracedFunction *self)
{
    PyObject_GC_UnTrack(self);
    FUNCTION_OBJECTS(CLEAR)
    Py_CLEAR(self->dict);
    Py_CLEAR(self->latest_shapes);
    Py_TYPE(self)->tp_free(self);
}

static PyGetSetDef function_attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyTypeObject TracedFunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.TracedFunction",
    .tp_basicsize = sizeof(TracedFunction),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = TracedFunction_new,
    .tp_vectorcall_offset = offsetof(TracedFunction, call),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = TracedFunction_bind,
    .tp_dictoffset = offsetof(TracedFunction, dict),
    .tp_getset = function_attributes,
    .tp_traverse = (traverseproc)TracedFunction_traverse,
    .tp_dealloc = (destructor)TracedFunction_dealloc,
};
