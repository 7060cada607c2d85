/* Records the jobs that Python begins and ends, and takes in those of a native buffer. */
#include "recorder.h"

#include <structmember.h>

/* Finds the entry that `end(job)` closes, and returns its position in self->open. */
static inline Py_ssize_t find_open(Recorder *self, PyObject *job)
{
    Py_ssize_t thread = calling_thread(self);
    if (thread < 0)
        return FAILED;
    Py_ssize_t elsewhere = NOT_RECORDED;
    for (Py_ssize_t at = self->open_count - 1; at >= 0; at--) {
        int32_t index = self->open[at].index;
        if (PyList_GET_ITEM(self->jobs, index) != job || self->open[at].kind == SCOPED)
            continue;
        if (self->entries[index].thread == thread)
            return at;
        if (elsewhere < 0)
            elsewhere = at;
    }
    if (elsewhere >= 0)
        return elsewhere;
    /* Only now, since the job's work has left its object out of the caches. */
    Py_ssize_t problem = check_recordable(self, job);
    if (problem)
        return problem;
    if (self->dropped_open == 0)
        return misuse(self, "unmatched", job);
    self->dropped_open--;
    return NOT_RECORDED;
}

static PyObject *index_or_error(Py_ssize_t index)
{
    return index == FAILED ? NULL : PyLong_FromSsize_t(index);
}

PyObject *Recorder_begin(Recorder *self, PyObject *job)
{
    if (open_entry(self, job, 0) == FAILED)
        return NULL;
    Py_RETURN_NONE;
}

PyObject *Recorder_end(Recorder *self, PyObject *job)
{
    Py_ssize_t at = find_open(self, job);
    if (at == FAILED)
        return NULL;
    if (at >= 0)
        close_at(self, at);
    Py_RETURN_NONE;
}

static PyObject *Recorder_jobs(Recorder *self, PyObject *Py_UNUSED(none))
{
    return PyList_AsTuple(self->jobs);
}

static PyObject *Recorder_has_room(Recorder *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(!self->finished && self->count < self->capacity);
}

static PyObject *Recorder_open(Recorder *self, PyObject *args)
{
    PyObject *job;
    int scoped;
    if (!PyArg_ParseTuple(args, "Op", &job, &scoped))
        return NULL;
    return index_or_error(open_entry(self, job, scoped));
}

static PyObject *Recorder_find(Recorder *self, PyObject *job)
{
    Py_ssize_t at = find_open(self, job);
    return index_or_error(at < 0 ? at : self->open[at].index);
}

static PyObject *Recorder_close(Recorder *self, PyObject *argument)
{
    Py_ssize_t index = PyNumber_AsSsize_t(argument, NULL);
    if (index == -1 && PyErr_Occurred())
        return NULL;
    for (Py_ssize_t at = self->open_count - 1; at >= 0; at--) {
        if (self->open[at].index == index) {
            close_at(self, at);
            Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

static inline Py_ssize_t add_entry(Recorder *self, PyObject *job, Entry timed)
{
    Entry *entry = append(self, job, timed.parent, timed.thread);
    if (entry == NULL)
        return NOT_RECORDED;
    *entry = timed;
    if (timed.parent >= 0) {
        Entry parent = self->entries[timed.parent];
        int64_t latest = parent.end == STILL_OPEN ? now_ns() : parent.end;
        self->is_nested &= parent.start <= timed.start && timed.end <= latest;
    }
    self->earliest_start = Py_MIN(self->earliest_start, timed.start);
    self->latest_end = Py_MAX(self->latest_end, timed.end);
    return self->count - 1;
}

static PyObject *Recorder_add(Recorder *self, PyObject *args)
{
    PyObject *job, *start_object, *end_object, *parent_object;
    if (!PyArg_ParseTuple(args, "OO!O!O", &job, &PyLong_Type, &start_object, &PyLong_Type,
                          &end_object, &parent_object))
        return NULL;
    int start_overflow, end_overflow;
    int64_t start = PyLong_AsLongLongAndOverflow(start_object, &start_overflow);
    int64_t end = PyLong_AsLongLongAndOverflow(end_object, &end_overflow);
    Py_ssize_t parent = parent_object == Py_None ? 0 : PyNumber_AsSsize_t(parent_object, NULL);
    if (PyErr_Occurred())
        return NULL;
    Py_ssize_t thread = calling_thread(self);
    Py_ssize_t problem = thread < 0 ? FAILED : check_recordable(self, job);
    if (problem)
        return index_or_error(problem);
    if (start_overflow || end_overflow || start == STILL_OPEN || end < start)
        return index_or_error(misuse(self, "times", job));
    if (parent_object == Py_None)
        parent = innermost(self, thread);
    else if (parent < NO_PARENT || parent >= self->count)
        return index_or_error(misuse(self, "parent", job));
    Entry timed = {start, end, (int32_t)parent, (uint32_t)thread};
    return index_or_error(add_entry(self, job, timed));
}

static int entries_match(Recorder *self, PyObject *jobs, PyObject *entries, PyObject *threads)
{
    int match = PyBytes_GET_SIZE(entries) == PyTuple_GET_SIZE(jobs) * (Py_ssize_t)sizeof(Entry);
    for (Py_ssize_t at = 0; match && at < PyTuple_GET_SIZE(jobs); at++) {
        Entry entry = entry_at(entries, at);
        match = PyObject_TypeCheck(PyTuple_GET_ITEM(jobs, at), self->job_type)
                && STILL_OPEN < entry.start && entry.start <= entry.end
                && NO_PARENT <= entry.parent && entry.parent < at
                && entry.thread < (size_t)PyTuple_GET_SIZE(threads);
    }
    return match;
}

static PyObject *Recorder_extend(Recorder *self, PyObject *args)
{
    PyObject *jobs, *entries, *threads;
    unsigned int dropped;
    if (!PyArg_ParseTuple(args, "O!SO!I", &PyTuple_Type, &jobs, &entries, &PyTuple_Type, &threads,
                          &dropped))
        return NULL;
    if (!entries_match(self, jobs, entries, threads)) {
        PyErr_SetString(PyExc_ValueError, "the entries do not match their jobs and threads");
        return NULL;
    }
    Py_ssize_t *indexes = PyMem_New(Py_ssize_t, PyTuple_GET_SIZE(threads));
    if (indexes == NULL)
        return PyErr_NoMemory();
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(threads); at++) {
        if ((indexes[at] = thread_index(self, PyTuple_GET_ITEM(threads, at))) < 0) {
            PyMem_Free(indexes);
            return NULL;
        }
    }
    Py_ssize_t first = self->count, dropped_before = self->dropped;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(jobs) && !self->finished; at++) {
        Entry entry = entry_at(entries, at);
        entry.parent += entry.parent >= 0 ? (int32_t)first : 0;
        entry.thread = (uint32_t)indexes[entry.thread];
        if (add_entry(self, PyTuple_GET_ITEM(jobs, at), entry) < 0)
            break;
    }
    PyMem_Free(indexes);
    self->dropped = dropped_before + dropped + PyTuple_GET_SIZE(jobs) - (self->count - first);
    return Py_BuildValue("nn", first, self->count - first);
}

static PyObject *Recorder_innermost(Recorder *self, PyObject *Py_UNUSED(none))
{
    Py_ssize_t thread = calling_thread(self);
    return index_or_error(thread < 0 ? FAILED : innermost(self, thread));
}

static PyObject *Recorder_entry(Recorder *self, PyObject *argument)
{
    Py_ssize_t index = PyNumber_AsSsize_t(argument, NULL);
    if (index == -1 && PyErr_Occurred())
        return NULL;
    if (index < 0 || index >= self->count || index >= PyList_GET_SIZE(self->jobs)) {
        PyErr_SetString(PyExc_IndexError, "no such entry");
        return NULL;
    }
    Entry entry = self->entries[index];
    return Py_BuildValue("OLLi", PyList_GET_ITEM(self->jobs, index), (long long)entry.start,
                         (long long)entry.end, (int)entry.parent);
}

/* Lists the indexes of the open entries: all, or those stacked within `outer`. */
static PyObject *list_open(Recorder *self, int all, Py_ssize_t outer)
{
    PyObject *indexes = PyList_New(0);
    if (!all && (outer < 0 || outer >= self->count || self->entries[outer].end != STILL_OPEN))
        return indexes;
    for (Py_ssize_t at = 0; indexes != NULL && at < self->open_count; at++) {
        if (!all && !is_stacked_within(self, self->open[at], (int32_t)outer))
            continue;
        PyObject *index = PyLong_FromLong(self->open[at].index);
        if (index == NULL || PyList_Append(indexes, index) < 0)
            Py_CLEAR(indexes);
        Py_XDECREF(index);
    }
    return indexes;
}

static PyObject *Recorder_stacked_within(Recorder *self, PyObject *argument)
{
    Py_ssize_t index = PyNumber_AsSsize_t(argument, NULL);
    return index == -1 && PyErr_Occurred() ? NULL : list_open(self, 0, index);
}

static PyObject *Recorder_open_entries(Recorder *self, PyObject *Py_UNUSED(none))
{
    return list_open(self, 1, NO_PARENT);
}

static PyObject *Recorder_finish(Recorder *self, PyObject *args)
{
    long long start_ns, end_ns;
    if (!PyArg_ParseTuple(args, "LL", &start_ns, &end_ns))
        return NULL;
    self->finished = 1;
    if (self->open_count > 0 || self->earliest_start < start_ns || self->latest_end > end_ns)
        self->is_nested = 0;
    while (self->open_count > 0)
        self->entries[self->open[--self->open_count].index].end = end_ns;
    PyObject *threads = PySequence_Tuple(self->threads);
    if (threads == NULL)
        return NULL;
    const char *packed = self->entries == NULL ? "" : (const char *)self->entries;
    return Py_BuildValue("Oy#NnO", self->jobs, packed, self->count * (Py_ssize_t)sizeof(Entry),
                         threads, self->dropped, self->is_nested ? Py_True : Py_False);
}

static PyObject *Recorder_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *job_type, *current_thread, *on_misuse;
    int capacity, slice_capacity;
    if (!PyArg_ParseTuple(args, "O!iiOO", &PyType_Type, &job_type, &capacity, &slice_capacity, &current_thread,
                          &on_misuse))
        return NULL;
    Recorder *self = (Recorder *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->job_type = (PyTypeObject *)Py_NewRef(job_type);
    self->current_thread = Py_NewRef(current_thread);
    self->on_misuse = Py_NewRef(on_misuse);
    self->capacity = capacity;
    self->slice_capacity = slice_capacity;
    self->earliest_start = INT64_MAX;
    self->latest_end = INT64_MIN;
    self->is_nested = 1;
    if ((self->jobs = PyList_New(FIRST_ROOM)) == NULL || (self->events = PyList_New(0)) == NULL
        || (self->threads = PyDict_New()) == NULL || (self->scope = PyContextVar_New("otel_infer.job", NULL)) == NULL)
        Py_CLEAR(self);
    else
        Py_SET_SIZE(self->jobs, 0); /* From nothing, a list would grow to this in a dozen steps. */
    return (PyObject *)self;
}

/* There is no tp_clear: the members never change, so a cycle can be broken at another object. */
static int Recorder_traverse(Recorder *self, visitproc visit, void *arg)
{
    Py_VISIT(self->job_type);
    Py_VISIT(self->scope);
    Py_VISIT(self->current_thread);
    Py_VISIT(self->on_misuse);
    Py_VISIT(self->jobs);
    Py_VISIT(self->events);
    Py_VISIT(self->threads);
    return 0;
}

static void Recorder_dealloc(Recorder *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->job_type);
    Py_XDECREF(self->scope);
    Py_XDECREF(self->current_thread);
    Py_XDECREF(self->on_misuse);
    Py_XDECREF(self->jobs);
    Py_XDECREF(self->events);
    Py_XDECREF(self->threads);
    PyMem_Free(self->entries);
    PyMem_Free(self->open);
    PyMem_Free(self->timings);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)Recorder_begin, METH_O, NULL},
    {"end", (PyCFunction)Recorder_end, METH_O, NULL},
    {"has_room", (PyCFunction)Recorder_has_room, METH_NOARGS, NULL},
    {"jobs", (PyCFunction)Recorder_jobs, METH_NOARGS, NULL},
    {"open", (PyCFunction)Recorder_open, METH_VARARGS, NULL},
    {"find", (PyCFunction)Recorder_find, METH_O, NULL},
    {"close", (PyCFunction)Recorder_close, METH_O, NULL},
    {"add", (PyCFunction)Recorder_add, METH_VARARGS, NULL},
    {"extend", (PyCFunction)Recorder_extend, METH_VARARGS, NULL},
    {"innermost", (PyCFunction)Recorder_innermost, METH_NOARGS, NULL},
    {"entry", (PyCFunction)Recorder_entry, METH_O, NULL},
    {"stacked_within", (PyCFunction)Recorder_stacked_within, METH_O, NULL},
    {"open_entries", (PyCFunction)Recorder_open_entries, METH_NOARGS, NULL},
    {"tally", (PyCFunction)Recorder_tally, METH_VARARGS, NULL},
    {"timings", (PyCFunction)Recorder_timings, METH_NOARGS, NULL},
    {"finish", (PyCFunction)Recorder_finish, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"scope", T_OBJECT, offsetof(Recorder, scope), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RecorderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.Recorder",
    .tp_basicsize = sizeof(Recorder),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Recorder_new,
    .tp_traverse = (traverseproc)Recorder_traverse,
    .tp_dealloc = (destructor)Recorder_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
