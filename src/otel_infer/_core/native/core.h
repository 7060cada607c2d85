/* The C core. _native.pyi documents what Python sees of it. */
#ifndef OTEL_INFER_CORE_H
#define OTEL_INFER_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "buffer.h"

extern PyTypeObject BaselineBaseType, BufferType, JobSharesType, RecorderType, RunBaseType, RunCountersType,
    StepBaseType, StopwatchType, TracedFunctionType;

typedef struct {
    PyObject_HEAD
    otel_infer_buffer handle; /* 0 once closed */
    Contents contents;
} Buffer;

typedef struct {
    PyObject_HEAD
    PyObject *limits;
    double large_size;
    long long ended_ns;
    char is_slower;
} Baseline;

/* The fields of `Vitals`, in _core/fallback. */
enum {
    CPU, SYSTEM, QUEUE_WAIT, VOLUNTARY, INVOLUNTARY, MINOR_FAULTS, MAJOR_FAULTS, OWN_GC, DENORMALS, BLOCKS_LOOP,
    FIRST_OF_PROCESS, GC = FIRST_OF_PROCESS, PROCESS_CPU, PROCESS_INVOLUNTARY, OVERLAP, COUNTERS
};
enum { TRACE_ID, SPAN_ID, IS_REMOTE, TRACE_FLAGS, TRACE_STATE, IS_VALID, SPAN_CONTEXT_FIELDS };
#define UNKNOWN (-1) /* a count that could not be read */
enum { NO_RUN, NESTED_RUN, OUTERMOST_RUN, DETACHED_RUN, REMOTE_RUN }; /* what is being timed, as in _core/fallback */

typedef struct {
    PyObject_HEAD
    long long start_ns, end_ns;
    unsigned long thread;
    int64_t counters[COUNTERS]; /* their readings until it stops, and then their changes */
    uint64_t run_ns, context_version;
    unsigned forks, outer_flags;
    int kind, concurrency;
    char is_in_loop, times_thread;
} RunCounters;

static inline PyObject *count_or_none(int64_t count)
{
    return count == UNKNOWN ? Py_NewRef(Py_None) : PyLong_FromLongLong(count);
}

static inline Entry entry_at(PyObject *entries, Py_ssize_t index)
{
    Entry entry;
    memcpy(&entry, PyBytes_AS_STRING(entries) + (size_t)index * sizeof(Entry), sizeof(Entry));
    return entry;
}

PyObject *new_buffer(int is_throttled);
/* Closes a Buffer if it is still open, and returns what it holds. */
Contents buffer_contents(PyObject *buffer);
/* Copies the contents to one block, for PyMem_Free: the entries, then their jobs' ids, then their outcomes. */
Entry *buffer_copy(Contents contents, uint32_t **ids, Note *notes);
/* Reads the counters, and starts the clock. */
PyObject *start_counters(int kind);
/* Stops the clock and reads the counters. Only the first call does anything. */
void stop_counters(RunCounters *counters);
/* Returns how much of a thread's CPU time so far, which is `cpu`, it has spent within runs. */
int64_t cpu_in_runs(unsigned long id, int64_t cpu);
/* Reads the calling thread's times on a core and in the run queue. The text is empty if it cannot. */
void read_own_schedstat(char *text, size_t room);
/* Says whether a run is surely not slow. _native.pyi explains `work` and `pause`. */
int is_within_limit(const Baseline *baseline, double size, double duration, double work, double pause);
/* Folds a run into a JobShares. Once that has learned from enough runs, it does so only if the run `is_chosen`. */
int learn_shares(PyObject *shares, PyObject *source, int64_t start, int64_t end, int is_chosen);
int intern_function_names(void);
int intern_run_names(void);
int intern_stage_names(void);
int intern_step_names(void);
int prepare_counters(void);

PyObject *are_buffers_scarce(PyObject *module, PyObject *none);
PyObject *is_large_run_open(PyObject *module, PyObject *none);
PyObject *catch_sigterm(PyObject *module, PyObject *finish);
PyObject *guards_hold(PyObject *module, PyObject *guards);
PyObject *make_current(PyObject *module, PyObject *handle);
PyObject *describe_job(PyObject *module, PyObject *id);
PyObject *on_collection(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *read_counters(PyObject *module, PyObject *path);
PyObject *thread_cpu(PyObject *module, PyObject *id);
PyObject *thread_ids(PyObject *module, PyObject *none);
PyObject *retry_if_interrupted(PyObject *module, PyObject *method);
PyObject *encode_otlp(PyObject *module, PyObject *args);
PyObject *encode_run(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *encode_chrome(PyObject *module, PyObject *args);

#endif
