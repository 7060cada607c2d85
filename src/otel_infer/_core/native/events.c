/* Times custom events, and adds them to the current run's recorder. */
#include "recorder.h"

#include <structmember.h>

#define TOTALS_SEARCHED 64
#define MAX_JOB_TOTALS 16384
#define MAX_DEPTH 4096

enum { START, OUTER, DEPTH, VALUE, FIELDS }; /* of an open timing, which is a list */

/* Charges an event's time to the innermost entry. Returns the timing's index, NOT_RECORDED or FAILED. */
static Py_ssize_t tally(Recorder *self, PyObject *event, int64_t start, int64_t end, int32_t *owner)
{
    Py_ssize_t thread = calling_thread(self);
    if (thread < 0)
        return FAILED;
    *owner = innermost(self, thread);
    if (self->finished)
        return NOT_RECORDED;
    int64_t duration = (int64_t)((uint64_t)end - (uint64_t)start);
    Py_ssize_t count = PyList_GET_SIZE(self->events);
    if (count >= self->slice_capacity + MAX_JOB_TOTALS)
        *owner = NO_PARENT;
    Py_ssize_t first = Py_MAX(Py_MAX(self->slice_capacity, 0), count - TOTALS_SEARCHED);
    for (Py_ssize_t at = count - 1; at >= first; at--) {
        Timing *total = &self->timings[at];
        if (total->owner == *owner && PyList_GET_ITEM(self->events, at) == event) {
            total->duration = (int64_t)((uint64_t)total->duration + (uint64_t)duration);
            total->count++;
            return at;
        }
    }
    if (count >= self->slice_capacity + self->capacity)
        return NOT_RECORDED;
    Timing *timings = grow_if_full(self->timings, count, &self->timings_allocated, sizeof(Timing));
    if (timings == NULL)
        return NOT_RECORDED;
    self->timings = timings;
    if (PyList_Append(self->events, event) < 0) {
        PyErr_Clear();
        return NOT_RECORDED;
    }
    timings[count] = (Timing){count < self->slice_capacity ? start : MERGED, duration, 1, *owner,
                              (uint32_t)thread};
    return count;
}

PyObject *Recorder_tally(Recorder *self, PyObject *args)
{
    PyObject *event;
    long long start, end;
    int32_t owner;
    if (!PyArg_ParseTuple(args, "OLL", &event, &start, &end))
        return NULL;
    Py_ssize_t index = tally(self, event, start, end, &owner);
    return index == FAILED ? NULL : Py_BuildValue("ni", index, (int)owner);
}

PyObject *Recorder_timings(Recorder *self, PyObject *Py_UNUSED(none))
{
    PyObject *rows = PyList_New(0);
    for (Py_ssize_t at = 0; rows != NULL && at < PyList_GET_SIZE(self->events); at++) {
        Timing timing = self->timings[at];
        PyObject *start = timing.start == MERGED ? Py_NewRef(Py_None)
                                                 : PyLong_FromLongLong(timing.start);
        PyObject *row = Py_BuildValue("OiINLL", PyList_GET_ITEM(self->events, at),
                                      (int)timing.owner, (unsigned)timing.thread, start,
                                      (long long)timing.duration, (long long)timing.count);
        if (row == NULL || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

typedef struct {
    PyObject_HEAD
    PyObject *open_timing, *current_run, *listeners, *recorder_name, *stop_name;
} Stopwatch;

static int Stopwatch_init(Stopwatch *self, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *open_timing, *current_run;
    if (!PyArg_ParseTuple(args, "O!O!", &PyContextVar_Type, &open_timing, &PyContextVar_Type,
                          &current_run))
        return -1;
    Py_XSETREF(self->listeners, PyTuple_New(0));
    Py_XSETREF(self->recorder_name, PyUnicode_InternFromString("_recorder"));
    Py_XSETREF(self->stop_name, PyUnicode_InternFromString("_stop"));
    if (self->recorder_name == NULL || self->stop_name == NULL)
        return -1;
    Py_XSETREF(self->current_run, Py_NewRef(current_run));
    Py_XSETREF(self->open_timing, Py_NewRef(open_timing));
    return 0;
}

/* Returns a new reference to the innermost open timing, or to None. */
static PyObject *innermost_timing(Stopwatch *self)
{
    PyObject *timing;
    if (self->open_timing == NULL) {
        PyErr_SetString(PyExc_TypeError, "the stopwatch was never initialised");
        return NULL;
    }
    if (PyContextVar_Get(self->open_timing, Py_None, &timing) < 0)
        return NULL;
    while (PyList_CheckExact(timing) && PyList_GET_SIZE(timing) == FIELDS) {
        if (PyList_GET_ITEM(timing, START) != Py_None)
            return timing;
        Py_SETREF(timing, Py_NewRef(PyList_GET_ITEM(timing, OUTER)));
    }
    Py_DECREF(timing);
    Py_RETURN_NONE;
}

static PyObject *Stopwatch_enter(Stopwatch *self, PyObject *Py_UNUSED(none))
{
    PyObject *outer = innermost_timing(self);
    if (outer == NULL)
        return NULL;
    long depth = outer == Py_None ? 0 : PyLong_AsLong(PyList_GET_ITEM(outer, DEPTH));
    if (depth < 0 || depth >= MAX_DEPTH) {
        PyErr_Clear();
        Py_SETREF(outer, Py_NewRef(Py_None));
        depth = 0;
    }
    PyObject *timing = PyList_New(FIELDS), *token = NULL;
    if (timing == NULL) {
        Py_DECREF(outer);
        return NULL;
    }
    PyList_SET_ITEM(timing, OUTER, outer);
    PyList_SET_ITEM(timing, VALUE, Py_NewRef(Py_None));
    PyList_SET_ITEM(timing, DEPTH, PyLong_FromLong(depth + 1));
    PyList_SET_ITEM(timing, START, PyLong_FromLongLong(now_ns()));
    if (PyList_GET_ITEM(timing, DEPTH) != NULL && PyList_GET_ITEM(timing, START) != NULL)
        token = PyContextVar_Set(self->open_timing, timing);
    Py_DECREF(timing);
    if (token == NULL)
        return NULL;
    Py_DECREF(token);
    return Py_NewRef(self);
}

/* Tallies a timing that has no value and no listeners. 1 if it did, 0 if Python must, -1 on an error. */
static int stop_natively(Stopwatch *self, PyObject *timing, int64_t end)
{
    PyObject *run;
    if (timing == Py_None || PyList_GET_ITEM(timing, VALUE) != Py_None || self->listeners == NULL
        || !PyTuple_CheckExact(self->listeners) || PyTuple_GET_SIZE(self->listeners) > 0)
        return 0;
    int64_t start = PyLong_AsLongLong(PyList_GET_ITEM(timing, START));
    if ((start == -1 && PyErr_Occurred()) || PyContextVar_Get(self->current_run, Py_None, &run) < 0)
        return -1;
    PyObject *recorder = run == Py_None ? Py_NewRef(run) : PyObject_GetAttr(run, self->recorder_name);
    Py_DECREF(run);
    if (recorder == NULL)
        return -1;
    int32_t owner;
    Py_ssize_t index = Py_IS_TYPE(recorder, &RecorderType)
                           ? tally((Recorder *)recorder, (PyObject *)self, start, end, &owner)
                           : NOT_RECORDED;
    Py_DECREF(recorder);
    if (index < 0)
        return index == FAILED ? -1 : 0;
    return PyList_SetItem(timing, START, Py_NewRef(Py_None)) < 0 ? -1 : 1;
}

static PyObject *Stopwatch_exit(Stopwatch *self, PyObject *const *Py_UNUSED(args),
                                Py_ssize_t Py_UNUSED(count))
{
    int64_t end = now_ns();
    PyObject *timing = innermost_timing(self);
    if (timing == NULL)
        return NULL;
    int done = stop_natively(self, timing, end);
    Py_DECREF(timing);
    if (done != 0)
        return done < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *end_ns = PyLong_FromLongLong(end);
    if (end_ns == NULL)
        return NULL;
    PyObject *result = PyObject_CallMethodOneArg((PyObject *)self, self->stop_name, end_ns);
    Py_DECREF(end_ns);
    return result;
}

static PyObject *Stopwatch_innermost(Stopwatch *self, PyObject *Py_UNUSED(none))
{
    return innermost_timing(self);
}

static int Stopwatch_traverse(Stopwatch *self, visitproc visit, void *arg)
{
    Py_VISIT(self->open_timing);
    Py_VISIT(self->current_run);
    Py_VISIT(self->listeners);
    return 0;
}

static int Stopwatch_clear(Stopwatch *self)
{
    Py_CLEAR(self->open_timing);
    Py_CLEAR(self->current_run);
    Py_CLEAR(self->listeners);
    return 0;
}

static void Stopwatch_dealloc(Stopwatch *self)
{
    PyObject_GC_UnTrack(self);
    Stopwatch_clear(self);
    Py_XDECREF(self->recorder_name);
    Py_XDECREF(self->stop_name);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"_innermost", (PyCFunction)Stopwatch_innermost, METH_NOARGS, NULL},
    {"__enter__", (PyCFunction)Stopwatch_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))Stopwatch_exit, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"_listeners", T_OBJECT_EX, offsetof(Stopwatch, listeners), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject StopwatchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.Stopwatch",
    .tp_basicsize = sizeof(Stopwatch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)Stopwatch_init,
    .tp_traverse = (traverseproc)Stopwatch_traverse,
    .tp_clear = (inquiry)Stopwatch_clear,
    .tp_dealloc = (destructor)Stopwatch_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
