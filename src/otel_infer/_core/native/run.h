/* A run, as run.c shares it with stage.c, step.c and traced_function.c. */
#ifndef OTEL_INFER_RUN_H
#define OTEL_INFER_RUN_H

#include "names.h"
#include "recorder.h"

#define IS_SET(member) ((member) != NULL && (member) != Py_None)

/* Each is `_name` in Python, and is None until it is set. */
#define RUN_OBJECTS(X)                                                                             \
    X(spec) X(shapes) X(source) X(plan) X(route) X(process) X(thread) X(outer_context)             \
    X(inner_context) X(parent) X(trace_id) X(span_id) X(span) X(counters) X(reading) X(buffer)     \
    X(outer_buffer) X(recorder) X(context_token) X(run_token) X(describe_jobs)             \
    X(parent_start) X(in_stage) X(role) X(reservation) X(implicit_shapes)

typedef struct {
    PyObject_HEAD
    RUN_OBJECTS(DECLARE)
    long long start_ns, end_ns, wall_offset_ns, size;
    unsigned long long target_id;
    int entered, trace_flags;
    char detailed, detail_undecided, takes_jobs, is_open, is_notable, is_blocking, is_remote;
} Run;

Run *new_run(PyTypeObject *type, PyObject *spec, PyObject *shapes, PyObject *source);
/* These two return 0 if a signal handler has raised. `error` is the run's own, or None. */
int start_run(Run *self);
int end_run(Run *self, PyObject *error);
/* Returns the plan by which to start a run in a stage, or else None, or NULL if a signal handler has raised.
 * `span` is the current one, or None. */
PyObject *join_stage(Run *self, PyObject *plan, PyObject *stage, PyObject *span);
/* Tells its stage of an ordinary run that has ended. 0 if a signal handler has raised. */
int leave_stage(Run *self, double elements);

/* Drops a call's result, and returns whether it had one. */
static inline int succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

/* Returns a context variable's value or None, as a reference borrowed from the thread's context.
 * It is valid only until something allocates or calls Python. */
static inline PyObject *context_value(PyObject *variable)
{
    PyObject *value = NULL;
    if (PyContextVar_Get(variable, NULL, &value) < 0)
        PyErr_Clear();
    Py_XDECREF(value);
    return value == NULL ? Py_None : value;
}

#endif
