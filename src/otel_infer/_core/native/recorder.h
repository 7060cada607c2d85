/* One run's entries, shared by recorder.c (jobs), events.c and PyTorch's fast path, which inlines what it uses.
 *
 * The GIL is the lock. Calling into Python or allocating an object can let another thread in, so
 * each method does those before it reads the entries or after it has finished changing them.
 */
#ifndef OTEL_INFER_RECORDER_H
#define OTEL_INFER_RECORDER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "clock.h"
#include "core.h"

#define STILL_OPEN INT64_MIN
#define MERGED INT64_MIN
#define FIRST_ROOM 128 /* items, in an array that grows */
#define NOT_RECORDED (-1)
#define FAILED (-2) /* with a Python exception set */

/* How an open entry takes part in choosing parents, as in _core/fallback/recorder.py. */
enum { STACKED, DETACHED, SCOPED };

typedef struct {
    int32_t index;
    int32_t kind;
} OpenEntry;

/* One occurrence of an event or, where start is MERGED, the total of several. */
typedef struct {
    int64_t start, duration, count;
    int32_t owner;
    uint32_t thread;
} Timing;

typedef struct {
    PyObject_HEAD
    PyTypeObject *job_type;
    PyObject *scope, *current_thread, *on_misuse;
    PyObject *jobs;    /* list: the job of each entry */
    PyObject *threads; /* dict: thread to index */
    Entry *entries;
    OpenEntry *open; /* oldest first */
    Py_ssize_t count, entries_allocated, open_count, open_allocated, capacity, dropped, dropped_open;
    PyObject *events; /* list: the event of each timing */
    Timing *timings;
    Py_ssize_t timings_allocated, slice_capacity;
    int64_t earliest_start, latest_end;
    uint64_t last_thread_state; /* with last_thread, saves asking Python on every call */
    Py_ssize_t last_thread;
    int any_scoped, is_nested, finished;
} Recorder;

/* Returns the array with room for one more item, or NULL. */
static inline void *grow_if_full(void *items, Py_ssize_t used, Py_ssize_t *allocated, size_t item_size)
{
    if (used < *allocated)
        return items;
    Py_ssize_t larger = *allocated ? *allocated * 2 : FIRST_ROOM;
    void *moved = PyMem_Realloc(items, (size_t)larger * item_size);
    if (moved != NULL)
        *allocated = larger;
    return moved;
}

static inline Py_ssize_t thread_index(Recorder *self, PyObject *thread)
{
    PyObject *next = PyLong_FromSsize_t(PyDict_GET_SIZE(self->threads));
    if (next == NULL)
        return FAILED;
    PyObject *known = PyDict_SetDefault(self->threads, thread, next);
    Py_ssize_t index = known == NULL ? FAILED : PyLong_AsSsize_t(known);
    Py_DECREF(next);
    return index;
}

/* Returns the calling thread's index, or FAILED. */
static inline Py_ssize_t calling_thread(Recorder *self)
{
    uint64_t state = PyThreadState_Get()->id;
    if (state == self->last_thread_state)
        return self->last_thread;
    PyObject *thread = PyObject_CallNoArgs(self->current_thread);
    if (thread == NULL)
        return FAILED;
    Py_ssize_t index = thread_index(self, thread);
    Py_DECREF(thread);
    if (index >= 0) {
        self->last_thread_state = state;
        self->last_thread = index;
    }
    return index;
}

/* Returns the entry that would be the parent of a job that this thread or task began now. */
static inline int32_t innermost(Recorder *self, Py_ssize_t thread)
{
    int32_t scoped = NO_PARENT;
    PyObject *value = NULL;
    if (self->any_scoped && PyContextVar_Get(self->scope, NULL, &value) == 0 && value != NULL) {
        int overflow;
        long index = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : -1;
        Py_DECREF(value);
        if (index >= 0 && index < self->count)
            scoped = (int32_t)index;
        while (scoped >= 0 && self->entries[scoped].end != STILL_OPEN)
            scoped = self->entries[scoped].parent;
    }
    for (Py_ssize_t at = self->open_count - 1; at >= 0 && self->open[at].index > scoped; at--) {
        int32_t index = self->open[at].index;
        if (self->open[at].kind == STACKED && self->entries[index].thread == thread)
            return index;
    }
    return scoped;
}

static inline Py_ssize_t misuse(Recorder *self, const char *kind, PyObject *job)
{
    PyObject *result = PyObject_CallFunction(self->on_misuse, "sO", kind, job);
    if (result == NULL)
        return FAILED;
    Py_DECREF(result);
    return NOT_RECORDED;
}

/* Returns 0 if the job can be recorded, and otherwise reports the misuse. */
static inline Py_ssize_t check_recordable(Recorder *self, PyObject *job)
{
    if (!PyObject_TypeCheck(job, self->job_type))
        return misuse(self, "type", job);
    return self->finished ? misuse(self, "late", job) : 0;
}

/* PyList_Append is on a page of its own, which a job's work leaves cold. */
static inline int append_to_list(PyObject *list, PyObject *item)
{
    Py_ssize_t size = PyList_GET_SIZE(list);
    if (size >= ((PyListObject *)list)->allocated)
        return PyList_Append(list, item) == 0;
    Py_SET_SIZE(list, size + 1);
    PyList_SET_ITEM(list, size, Py_NewRef(item));
    return 1;
}

/* Adds an entry, or counts a drop and returns NULL. Lack of memory is a drop: it must not fail the run. */
static inline Entry *append(Recorder *self, PyObject *job, int32_t parent, Py_ssize_t thread)
{
    if (self->count < self->capacity) {
        Entry *entries = grow_if_full(self->entries, self->count, &self->entries_allocated, sizeof(Entry));
        if (entries != NULL) {
            self->entries = entries;
            if (append_to_list(self->jobs, job)) {
                Entry *entry = &entries[self->count++];
                entry->parent = parent;
                entry->thread = (uint32_t)thread;
                return entry;
            }
            PyErr_Clear();
        }
    }
    self->dropped++;
    return NULL;
}

static inline Py_ssize_t open_entry(Recorder *self, PyObject *job, int scoped)
{
    Py_ssize_t thread = calling_thread(self);
    Py_ssize_t problem = thread < 0 ? FAILED : check_recordable(self, job);
    if (problem)
        return problem;
    Entry *entry = NULL;
    OpenEntry *open = grow_if_full(self->open, self->open_count, &self->open_allocated, sizeof(OpenEntry));
    if (open == NULL) {
        self->dropped++;
    } else {
        self->open = open;
        entry = append(self, job, innermost(self, thread), thread);
    }
    if (entry == NULL) {
        self->dropped_open += !scoped;
        return NOT_RECORDED;
    }
    self->any_scoped |= scoped;
    open[self->open_count++] = (OpenEntry){(int32_t)(self->count - 1), scoped ? SCOPED : STACKED};
    entry->end = STILL_OPEN;
    entry->start = now_ns();
    return self->count - 1;
}

static inline int is_stacked_within(Recorder *self, OpenEntry inner, int32_t outer)
{
    const Entry *entry = &self->entries[inner.index];
    return inner.kind == STACKED && entry->parent >= outer
           && entry->thread == self->entries[outer].thread;
}

static inline void close_at(Recorder *self, Py_ssize_t at)
{
    int32_t index = self->open[at].index;
    Entry *entry = &self->entries[index];
    entry->end = now_ns();
    if (entry->end > self->latest_end)
        self->latest_end = entry->end;
    for (self->open_count--; at < self->open_count; at++) {
        OpenEntry later = self->open[at + 1];
        if (self->entries[later.index].parent == index)
            self->is_nested = 0;
        if (is_stacked_within(self, later, index))
            later.kind = DETACHED;
        self->open[at] = later;
    }
}

PyObject *Recorder_begin(Recorder *self, PyObject *job);
PyObject *Recorder_end(Recorder *self, PyObject *job);
PyObject *Recorder_tally(Recorder *self, PyObject *args);
PyObject *Recorder_timings(Recorder *self, PyObject *none);

#endif
