/* Starts and ends an ordinary run without executing any Python.
 *
 * _run/run.py starts and ends any run. This does the same for the common case, from a plan that
 * _run/plan.py has made, and calls the subclass's `_start` or `_end` for any other.
 */
#include "run.h"

#include "exceptions.h"
#include "field.h"

#define SAMPLED 1 /* W3C's flags */
#define RANDOM_TRACE_ID 2
#define RUNS_THAT_WAKE_THE_WORKER 512
#define CLOCK_TRIES 3
#define MAX_CLOCK_GAP_NS 10000
#define RUNS_PER_FOLD 8 /* into the jobs' shares */

/* The fields of `Plan`, in _run/plan.py. */
enum {
    GUARDS, ROUTE, MODEL, BASELINE, NOTE_RUN, JOB_SHARES, SAMPLER, BUDGET, UNSAMPLED_BUDGET, JOBS_PER_TOKEN,
    WORKER, RING, PUT_IN_RING, SAMPLING, EXPORTS_RUNS, EXPORTS_JOBS, STORES_JOBS, NEEDS_EVERY_RUN, HAS_TAIL_RULES,
    KEEPS_UNSAMPLED, ALWAYS_RECORDS, THROTTLES_JOBS, MAY_COMPILE, IS_STEP, STEPS, RECORDER, PROCESS,
    CONTEXT, CONTEXT_TYPE, SPAN_KEY, SUPPRESS_KEY, PARENT_TYPES, PARENT_FIELD, START_FIELD, RUN_SPAN_TYPE,
    CURRENT_RUN, CURRENT_STAGE, GETRANDBITS, THIS_THREAD, PLAN_FIELDS
};
enum { RATIO, EMPTY_AT, INTERVAL, CAPACITY, SLOW_NS, BUDGET_FIELDS }; /* in _delivery/detail.py */

/* The attributes of Python objects that this file uses by name. */
#define NAMES(X)                                                                                   \
    X(_start) X(_end) X(_get_recording) X(_repair_context) X(_warn_of_reentry) X(_run)               \
    X(_keep_jobs) X(thread) X(wake) X(has_buffer) X(registered) X(late)

static struct {
    NAMES(DECLARE)
    PyObject *no_arguments, *bits_of_a_span_id, *bits_of_a_trace_id;
} names;

static Field plan_field = {.name = "plan"}, reading_field = {.name = "reading"}, room_field = {.name = "room"};

static Run *latest_run; /* that a plan started. It is borrowed, and forgotten as it is cleared. */

#define PLAN(field) PyTuple_GET_ITEM(plan, field)
#define UNSET(member) Py_XSETREF(member, Py_NewRef(Py_None))

int intern_run_names(void)
{
    return NAMES(INTERN) (names.no_arguments = PyTuple_New(0)) && (names.bits_of_a_span_id = PyLong_FromLong(64))
                   && (names.bits_of_a_trace_id = PyLong_FromLong(128))
               ? 0
               : -1;
}

/* Stores a new reference in a member. If it is NULL, returns 0 and leaves the member alone. */
static int set_member(PyObject **member, PyObject *value)
{
    if (value != NULL)
        Py_XSETREF(*member, value);
    return value != NULL;
}

/* These two read an attribute. One that cannot be read counts as false, or as 0. */
static int read_flag(PyObject *owner, PyObject *name)
{
    PyObject *value = PyObject_GetAttr(owner, name);
    if (!succeeded(value))
        PyErr_Clear();
    return value == Py_True;
}

static long long read_count(PyObject *owner, Field *field)
{
    PyObject *value = field_of(owner, field);
    long long number = value == NULL ? -1 : PyLong_AsLongLong(value);
    Py_XDECREF(value);
    PyErr_Clear();
    return Py_MAX(number, 0);
}

/* A model leaves the caches cold. Objects that are asked for together cost hardly more than one does. */
static void prefetch(PyObject *const *objects, Py_ssize_t count)
{
#ifdef __GNUC__
    for (Py_ssize_t at = 0; at < count; at++)
        __builtin_prefetch(objects[at]);
#else
    (void)objects, (void)count;
#endif
}

static void prefetch_items(PyObject *tuple)
{
    if (PyTuple_Check(tuple))
        prefetch(PySequence_Fast_ITEMS(tuple), PyTuple_GET_SIZE(tuple));
}

static void prefetch_plan(PyObject *plan)
{
    prefetch((PyObject **)&names, sizeof names / sizeof(PyObject *));
    prefetch_items(plan);
}

static int all_guards_hold(PyObject *guards)
{
    prefetch_items(guards);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(guards); at++)
        prefetch_items(PyTuple_GET_ITEM(guards, at));
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(guards); at++) {
        PyObject *guard = PyTuple_GET_ITEM(guards, at);
        if (!PyTuple_Check(guard) || PyTuple_GET_SIZE(guard) != 3)
            return 0;
        PyObject *owner = PyTuple_GET_ITEM(guard, 0), *name = PyTuple_GET_ITEM(guard, 1);
        PyObject *found = PyDict_CheckExact(owner) ? Py_XNewRef(PyDict_GetItemWithError(owner, name))
                                                   : PyObject_GetAttr(owner, name);
        if (found == NULL)
            return PyErr_Clear(), 0;
        int holds = (PyMethod_Check(found) ? PyMethod_GET_FUNCTION(found) : found) == PyTuple_GET_ITEM(guard, 2);
        Py_DECREF(found);
        if (!holds)
            return 0;
    }
    return 1;
}

PyObject *guards_hold(PyObject *Py_UNUSED(module), PyObject *guards)
{
    return PyBool_FromLong(PyTuple_Check(guards) && all_guards_hold(guards));
}

/* Counts the inputs' elements, as `input_shapes` does. */
static double count_elements(PyObject *shapes)
{
    double size = 0;
    for (Py_ssize_t at = 0; PyTuple_Check(shapes) && at < PyTuple_GET_SIZE(shapes); at++) {
        PyObject *shape = PyTuple_GetItem(PyTuple_GET_ITEM(shapes, at), 1);
        double elements = 1;
        for (Py_ssize_t axis = 0; shape != NULL && axis < PyTuple_Size(shape); axis++)
            elements *= PyLong_AsDouble(PyTuple_GET_ITEM(shape, axis));
        size += elements;
    }
    PyErr_Clear();
    return Py_MAX(size, 1);
}

/* Does what `_read_clocks` in _run/spans.py does, and returns the difference. */
static long long wall_offset(void)
{
    for (int tries = 1;; tries++) {
        struct timespec wall;
        int64_t before = now_ns();
        timespec_get(&wall, TIME_UTC);
        int64_t now = now_ns();
        if (now - before < MAX_CLOCK_GAP_NS || tries == CLOCK_TRIES)
            return (long long)wall.tv_sec * 1000000000 + wall.tv_nsec - now;
    }
}

static PyObject *span_in(PyObject *context, PyObject *plan)
{
    PyObject *span = context == Py_None ? NULL : PyDict_GetItem(context, PLAN(SPAN_KEY));
    return span == NULL ? Py_None : span;
}

/* Finds the parent, makes the ids and samples. 0 if the current span is of a kind that is not known. */
static int place_in_trace(Run *self, PyObject *plan, PyObject *context)
{
    PyObject *span = span_in(context, plan);
    if (IS_SET(span) && !IS_SET(self->in_stage) /* Joining a stage has found the parent. */
        && (PySequence_Contains(PLAN(PARENT_TYPES), (PyObject *)Py_TYPE(span)) != 1
            || !set_member(&self->parent, PyObject_GetAttr(span, PLAN(PARENT_FIELD))) || !PyTuple_Check(self->parent)
            || PyTuple_GET_SIZE(self->parent) != SPAN_CONTEXT_FIELDS))
        return 0;
    long flags = RANDOM_TRACE_ID, rule = 0; /* of the five that a ParentBased sampler has */
    if (IS_SET(span) && PyTuple_GET_ITEM(self->parent, IS_VALID) == Py_True) {
        flags = PyLong_AsLong(PyTuple_GET_ITEM(self->parent, TRACE_FLAGS));
        rule = (PyTuple_GET_ITEM(self->parent, IS_REMOTE) == Py_True ? 1 : 3) + !(flags & SAMPLED);
        set_member(&self->trace_id, Py_NewRef(PyTuple_GET_ITEM(self->parent, TRACE_ID)));
        if ((PyObject *)Py_TYPE(span) == PyTuple_GET_ITEM(PLAN(PARENT_TYPES), 0)
            && !set_member(&self->parent_start, PyObject_GetAttr(span, PLAN(START_FIELD))))
            PyErr_Clear();
    } else {
        UNSET(self->parent);
        set_member(&self->trace_id, PyObject_CallOneArg(PLAN(GETRANDBITS), names.bits_of_a_trace_id));
    }
    if (PyErr_Occurred()
        || !set_member(&self->span_id, PyObject_CallOneArg(PLAN(GETRANDBITS), names.bits_of_a_span_id)))
        return 0;
    PyObject *highest = PyTuple_GET_ITEM(PLAN(SAMPLING), rule); /* id that is sampled, or None */
    int sampled = highest != Py_None
                  && PyLong_AsUnsignedLongLongMask(self->trace_id) <= PyLong_AsUnsignedLongLongMask(highest);
    self->trace_flags = (int)(flags & RANDOM_TRACE_ID) | sampled;
    return !PyErr_Occurred() && PyObject_IsTrue(self->span_id);
}

static double *budget_of(PyObject *view)
{
    static double nothing[BUDGET_FIELDS];
    int is_budget = PyMemoryView_Check(view) && PyMemoryView_GET_BUFFER(view)->len == sizeof nothing;
    return is_budget ? PyMemoryView_GET_BUFFER(view)->buf : nothing;
}

/* Does what `_TokenBucket.take` does, to the same array. */
static int take_token(double *budget)
{
    double now = (double)now_ns() / 1e9;
    if (now < budget[EMPTY_AT] + budget[INTERVAL])
        return 0;
    budget[EMPTY_AT] = Py_MAX(budget[EMPTY_AT], now - budget[CAPACITY]) + budget[INTERVAL];
    return 1;
}

/* Does what `DetailPolicy.pick` does, with the top 53 bits of the span's id as the random number. */
static int is_picked(Run *self, double *budget)
{
    double chance = (double)(PyLong_AsUnsignedLongLongMask(self->span_id) >> 11) / 0x1p53;
    return chance < budget[RATIO] && take_token(budget);
}

/* Makes the context in which the run's span is current, and the span. */
static int make_context(Run *self, PyObject *plan, PyObject *outer_context)
{
    PyTypeObject *span_type = (PyTypeObject *)PLAN(RUN_SPAN_TYPE), *context_type = (PyTypeObject *)PLAN(CONTEXT_TYPE);
    return set_member(&self->span, PyBaseObject_Type.tp_new(span_type, names.no_arguments, NULL))
           && PyObject_SetAttr(self->span, names._run, (PyObject *)self) == 0
           && set_member(&self->inner_context, PyDict_Type.tp_new(context_type, names.no_arguments, NULL))
           && (outer_context == Py_None || PyDict_Update(self->inner_context, outer_context) == 0)
           && PyDict_SetItem(self->inner_context, PLAN(SPAN_KEY), self->span) == 0;
}

static int open_buffer(Run *self, PyObject *plan)
{
#ifdef __linux__
    if (!IS_SET(self->source))
        return 1;
    otel_infer_buffer handle = 0;
    if (self->takes_jobs && read_flag(self->source, names.has_buffer)) {
        if (!set_member(&self->buffer, new_buffer(PLAN(THROTTLES_JOBS) == Py_True)))
            return 0;
        handle = read_flag(self->source, names.registered) ? ((Buffer *)self->buffer)->handle : 0;
    }
    return !self->is_blocking || set_member(&self->outer_buffer, PyLong_FromUnsignedLongLong(buffer_make_current(handle)));
#else
    (void)self, (void)plan;
    return 1;
#endif
}

/* Undoes as much of `start_by_plan` as was done. 0 if the context is left for Python to repair. */
static int restore_context(Run *self, PyObject *plan)
{
#ifdef __linux__
    if (IS_SET(self->outer_buffer))
        buffer_make_current(PyLong_AsUnsignedLongLongMask(self->outer_buffer));
#endif
    int is_restored = context_value(PLAN(CONTEXT)) == self->inner_context;
    if (IS_SET(self->run_token) && PyContextVar_Reset(PLAN(CURRENT_RUN), self->run_token) < 0)
        PyErr_Clear();
    if (IS_SET(self->context_token) && PyContextVar_Reset(PLAN(CONTEXT), self->context_token) < 0)
        PyErr_Clear(), is_restored = 0;
    UNSET(self->outer_buffer);
    UNSET(self->run_token); /* A token holds all the caller's context variables. */
    UNSET(self->context_token);
    return is_restored;
}

/* Returns the plan by which a run can be started here, or else None, or NULL if a signal handler has raised.
 * That and any `outer_context` are new references. */
static PyObject *find_plan(Run *self, PyObject **outer_context)
{
    PyObject *plan = field_of(self->spec, &plan_field);
    if (plan == NULL || !PyTuple_Check(plan) || PyTuple_GET_SIZE(plan) != PLAN_FIELDS) {
        Py_XDECREF(plan);
        return PyErr_Clear(), Py_NewRef(Py_None);
    }
    prefetch_plan(plan);
    /* Any call can run a finalizer that changes the thread's context, so these are owned. */
    PyObject *context = Py_NewRef(IS_SET(self->outer_context) ? self->outer_context : context_value(PLAN(CONTEXT)));
    PyObject *stage = Py_NewRef(context_value(PLAN(CURRENT_STAGE)));
    int is_plain = context == Py_None
                   || (Py_IS_TYPE(context, (PyTypeObject *)PLAN(CONTEXT_TYPE)) && !PyDict_GetItem(context, PLAN(SUPPRESS_KEY)));
    if (!is_plain || context_value(PLAN(CURRENT_RUN)) != Py_None || !all_guards_hold(PLAN(GUARDS)))
        Py_SETREF(plan, Py_NewRef(Py_None));
    else if (stage != Py_None)
        Py_SETREF(plan, join_stage(self, plan, stage, span_in(context, plan)));
    Py_DECREF(stage);
    *outer_context = context;
    return plan;
}

/* Starts a run as `Run._start` would. 0 if it is left for Python to start. */
static int start_by_plan(Run *self, PyObject *plan, PyObject *outer_context)
{
    set_member(&self->outer_context, Py_NewRef(outer_context));
    if (!place_in_trace(self, plan, outer_context) || !make_context(self, plan, outer_context)
        || !set_member(&self->thread, PyObject_GetAttr(PLAN(THIS_THREAD), names.thread))
        || !set_member(&self->reading, field_of(PLAN(SAMPLER), &reading_field)))
        return 0;
    if (PLAN(STORES_JOBS) == Py_True || (PLAN(EXPORTS_JOBS) == Py_True && self->trace_flags & SAMPLED)) {
        PyObject *budget = self->trace_flags & SAMPLED ? PLAN(BUDGET) : PLAN(UNSAMPLED_BUDGET);
        self->detailed = (char)is_picked(self, budget_of(budget));
        self->detail_undecided = !self->detailed && PLAN(HAS_TAIL_RULES) == Py_True;
    }
    self->detail_undecided |= PLAN(KEEPS_UNSAMPLED) == Py_True && !self->detailed && !(self->trace_flags & SAMPLED);
    self->takes_jobs = self->detailed || self->detail_undecided || PLAN(ALWAYS_RECORDS) == Py_True;
    if (!IS_SET(self->in_stage))
        self->wall_offset_ns = wall_offset();
    int kind = self->is_remote ? REMOTE_RUN : self->is_blocking ? OUTERMOST_RUN : DETACHED_RUN;
    if (!open_buffer(self, plan) || !set_member(&self->context_token, PyContextVar_Set(PLAN(CONTEXT), self->inner_context))
        || !set_member(&self->run_token, PyContextVar_Set(PLAN(CURRENT_RUN), (PyObject *)self))
        || !set_member(&self->counters, start_counters(kind))) {
        PyErr_Clear();
        restore_context(self, plan);
        UNSET(self->buffer);
        return 0;
    }
    self->start_ns = self->end_ns = ((RunCounters *)self->counters)->start_ns;
    set_member(&self->plan, Py_NewRef(plan));
    set_member(&self->route, Py_NewRef(PLAN(ROUTE)));
    set_member(&self->process, Py_NewRef(PLAN(PROCESS)));
    self->is_open = 1;
    latest_run = self;
    return 1;
}

/* Says whether a run that has ended can go into the ring with no Python executed. */
static int is_ordinary(Run *self, PyObject *plan, double size)
{
    double duration = (double)(self->end_ns - self->start_ns);
    const int64_t *counters = ((RunCounters *)self->counters)->counters;
    double work = counters[CPU] == UNKNOWN ? duration : (double)(counters[CPU] + counters[GC]);
    double off_core = counters[CPU] == UNKNOWN ? 0 : duration - (double)(counters[CPU] - counters[OWN_GC]);
    double pause = PLAN(MAY_COMPILE) == Py_True ? duration : off_core;
    int is_quick = is_within_limit((Baseline *)PLAN(BASELINE), size, duration, work, pause)
                   && duration <= budget_of(PLAN(BUDGET))[SLOW_NS];
    if (IS_SET(self->in_stage) && self->detailed && !IS_SET(self->recorder))
        return 0; /* Its jobs must take their part of the trace's cap now, as `_keep_jobs` does for a recorder's. */
    if (!is_quick || self->is_notable || PyObject_Size(PLAN(RING)) >= read_count(PLAN(WORKER), &room_field))
        return 0;
    Py_ssize_t most_jobs = self->detailed ? PyLong_AsSsize_t(PLAN(JOBS_PER_TOKEN)) : PY_SSIZE_T_MAX;
    if (IS_SET(self->recorder)) {
        Recorder *recorder = (Recorder *)self->recorder;
        return Py_IS_TYPE(self->recorder, &RecorderType) && !recorder->open_count && !PyList_GET_SIZE(recorder->events)
               && recorder->count <= most_jobs;
    }
#ifdef __linux__
    if (self->detailed && IS_SET(self->buffer))
        return read_flag(self->source, names.late) && !buffers_are_scarce()
               && (Py_ssize_t)buffer_contents(self->buffer).count <= most_jobs;
#endif
    return 1;
}

/* Does what `Baseline.note_ordinary` does. The jobs of a few runs are enough for their shares. */
static void update_baseline(Run *self, PyObject *plan, PyObject *shapes, double size)
{
    Baseline *model = (Baseline *)PLAN(MODEL);
    PyObject *gap = PyLong_FromLongLong(Py_MAX(0, self->start_ns - model->ended_ns));
    model->ended_ns = self->end_ns;
    PyObject *inputs = self->size ? PyLong_FromLongLong(self->size) : Py_NewRef(shapes);
    PyObject *sample = gap && inputs ? PyTuple_Pack(3, inputs, self->counters, gap) : NULL;
    int done = sample && succeeded(PyObject_CallOneArg(PLAN(NOTE_RUN), sample));
    Py_XDECREF(gap);
    Py_XDECREF(inputs);
    Py_XDECREF(sample);
    PyObject *jobs = IS_SET(self->buffer) ? self->buffer : self->recorder;
    if (!done || !IS_SET(jobs))
        return;
    long octave = 0;
    for (uint64_t rest = (uint64_t)size; rest; rest >>= 1)
        octave++;
    PyObject *key = PyLong_FromLong(octave), *shares = key ? PyObject_GetItem(PLAN(JOB_SHARES), key) : NULL;
    /* A wait for a core falls in one job or another, so such a run says less. */
    int has_waited = 10 * ((RunCounters *)self->counters)->counters[QUEUE_WAIT] > self->end_ns - self->start_ns;
    unsigned one_in = (has_waited ? 4 : 1) * (((Baseline *)PLAN(BASELINE))->is_slower ? 1 : RUNS_PER_FOLD);
    int is_chosen = PyLong_AsUnsignedLongLongMask(self->span_id) % one_in == 0;
    if (shares != NULL && Py_IS_TYPE(shares, &JobSharesType))
        learn_shares(shares, jobs, self->start_ns, self->end_ns, is_chosen);
    Py_XDECREF(key);
    Py_XDECREF(shares);
}

/* The run is not detailed, so its jobs need not wait in the ring with it. None is open. */
static void discard_jobs(Recorder *recorder)
{
    recorder->finished = 1;
    recorder->count = recorder->entries_allocated = 0;
    PyMem_Free(recorder->entries);
    recorder->entries = NULL;
    if (PyList_SetSlice(recorder->jobs, 0, PY_SSIZE_T_MAX, NULL) < 0)
        PyErr_Clear();
}

/* Returns the shapes of its inputs, and of all else that its time depends on. */
static PyObject *judged_shapes(Run *self)
{
    if (!IS_SET(self->implicit_shapes))
        return Py_NewRef(self->shapes);
    return IS_SET(self->shapes) ? PySequence_Concat(self->shapes, self->implicit_shapes) : Py_NewRef(self->implicit_shapes);
}

PyObject *is_large_run_open(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    Run *run = latest_run;
    if (run == NULL || !run->is_open || !IS_SET(run->plan))
        Py_RETURN_FALSE;
    PyObject *plan = run->plan;
    double large = ((Baseline *)PLAN(BASELINE))->large_size;
    return PyBool_FromLong(large && (run->size ? (double)run->size : count_elements(run->shapes)) > large);
}

/* Ends an ordinary run, and puts it in the ring. 0 if the run is left for Python to end, and -1 if a signal
 * handler has raised. */
static int end_if_ordinary(Run *self, PyObject *plan)
{
    PyObject *shapes = judged_shapes(self);
    double size = self->size || shapes == NULL ? (double)self->size : count_elements(shapes);
    int is_ending = shapes != NULL && is_ordinary(self, plan, size);
    PyErr_Clear();
    if (is_ending && self->detailed && IS_SET(self->recorder)) {
        PyObject *can_wait = PyObject_CallMethodNoArgs((PyObject *)self, names._keep_jobs);
        is_ending = succeeded(can_wait) ? can_wait == Py_True : -1;
    }
    if (is_ending > 0) {
        update_baseline(self, plan, shapes, size);
        PyErr_Clear();
    }
    Py_XDECREF(shapes);
    if (is_ending <= 0)
        return is_ending;
    if (IS_SET(self->in_stage) && !leave_stage(self, size))
        return -1;
    if (PLAN(IS_STEP) == Py_True && !self->detailed)
        self->trace_flags = 0;
    int is_wanted = self->detailed || PLAN(NEEDS_EVERY_RUN) == Py_True
                    || (PLAN(EXPORTS_RUNS) == Py_True && self->trace_flags & SAMPLED);
    if (is_wanted && !succeeded(PyObject_CallOneArg(PLAN(PUT_IN_RING), (PyObject *)self)))
        return 0;
    self->is_open = 0;
    if (IS_SET(self->recorder) && !self->detailed)
        discard_jobs((Recorder *)self->recorder);
    if (!self->detailed)
        UNSET(self->buffer);
    UNSET(self->span); /* It refers back to the run. */
    UNSET(self->outer_context);
    UNSET(self->inner_context);
    UNSET(self->describe_jobs);
    UNSET(self->in_stage);
    if (PyObject_Size(PLAN(RING)) == RUNS_THAT_WAKE_THE_WORKER)
        succeeded(PyObject_CallMethodNoArgs(PLAN(WORKER), names.wake));
    return 1;
}

/* The one guard against signals: if a handler's exception cuts `_end` short, the run ends with that. */
static int end_in_python(Run *self, PyObject *error)
{
    if (succeeded(PyObject_CallMethodOneArg((PyObject *)self, names._end, error)))
        return 1;
    PyObject *interruption = caught();
    succeeded(PyObject_CallMethodOneArg((PyObject *)self, names._end, error == Py_None ? interruption : error));
    raise_again(interruption);
    return 0;
}

int end_run(Run *self, PyObject *error)
{
    if (self->entered > 1)
        return self->entered--;
    PyObject *plan = self->plan;
    if (!IS_SET(plan) || !self->is_open)
        return end_in_python(self, error);
    prefetch_plan(plan);
    /* The jobs first, so that one that is left open ends within the run. */
#ifdef __linux__
    if (IS_SET(self->buffer))
        buffer_contents(self->buffer);
#endif
    int may_be_ordinary = error == Py_None && !(IS_SET(self->recorder) && ((Recorder *)self->recorder)->open_count);
    if (may_be_ordinary) {
        stop_counters((RunCounters *)self->counters);
        self->end_ns = ((RunCounters *)self->counters)->end_ns;
    }
    int is_interrupted = !restore_context(self, plan)
                         && !succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._repair_context));
    int has_ended = is_interrupted ? -1 : may_be_ordinary ? end_if_ordinary(self, plan) : 0;
    if (has_ended < 0) {
        PyObject *interruption = caught();
        end_in_python(self, interruption);
        return raise_again(interruption) != NULL;
    }
    PyErr_Clear();
    return has_ended || end_in_python(self, error);
}

int start_run(Run *self)
{
    if (self->entered++ || self->start_ns)
        return succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._warn_of_reentry));
    PyObject *outer_context = NULL, *plan = find_plan(self, &outer_context);
    int has_started = IS_SET(plan) && start_by_plan(self, plan, outer_context);
    Py_XDECREF(outer_context);
    if (plan != NULL)
        PyErr_Clear();
    if (succeeded(plan) && (has_started || succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._start))))
        return 1;
    PyObject *interruption = caught();
    end_in_python(self, interruption);
    return raise_again(interruption) != NULL;
}

static PyObject *Run_enter(Run *self, PyObject *Py_UNUSED(none))
{
    return start_run(self) ? Py_NewRef(self) : NULL;
}

static PyObject *Run_exit(Run *self, PyObject *const *arguments, Py_ssize_t count)
{
    return end_run(self, count > 1 ? arguments[1] : Py_None) ? Py_NewRef(Py_None) : NULL;
}

/* Returns the recorder, which is made on first use. NULL if nobody wants jobs, or on an error. */
static Recorder *recorder_of(Run *self)
{
    if (self->takes_jobs && !IS_SET(self->recorder) && IS_SET(self->plan) && self->is_open) {
        PyObject *made = RecorderType.tp_new(&RecorderType, PyTuple_GET_ITEM(self->plan, RECORDER), NULL);
        if (made == NULL)
            PyErr_Clear();
        else if (IS_SET(self->recorder)) /* by a thread that an allocation let in */
            Py_DECREF(made);
        else
            set_member(&self->recorder, made);
    }
    if (!self->takes_jobs
        || (!IS_SET(self->recorder) && !succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._get_recording))))
        return NULL;
    return IS_SET(self->recorder) && Py_IS_TYPE(self->recorder, &RecorderType) ? (Recorder *)self->recorder : NULL;
}

static PyObject *Run_begin(Run *self, PyObject *job)
{
    Recorder *recorder = recorder_of(self);
    return recorder != NULL ? Recorder_begin(recorder, job) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *Run_end(Run *self, PyObject *job)
{
    Recorder *recorder = recorder_of(self);
    return recorder != NULL ? Recorder_end(recorder, job) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* A run with no plan may have observers or backends, which must see each job. */
static PyObject *Run_native_recorder(Run *self, PyObject *Py_UNUSED(none))
{
    Recorder *recorder = IS_SET(self->plan) ? recorder_of(self) : NULL;
    return recorder != NULL ? Py_NewRef(recorder) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Makes a `GroupedRun`, with the figures that `_measured_attributes` would give. */
static PyObject *Run_as_grouped(Run *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 2 || !IS_SET(self->counters) || !Py_IS_TYPE(self->counters, &RunCountersType))
        return PyErr_Format(PyExc_TypeError, "expected a run that the C core has ended");
    RunCounters *counters = (RunCounters *)self->counters;
    long long age = UNKNOWN;
    if (IS_SET(self->parent_start) && PyLong_CheckExact(self->parent_start)) {
        uint64_t unix_ns = (uint64_t)(self->start_ns + self->wall_offset_ns);
        age = (long long)(unix_ns - PyLong_AsUnsignedLongLongMask(self->parent_start));
        age = Py_MAX(0, age);
    }
    return Py_BuildValue("OOiOLLL(NNiNO)OO", self->trace_id, self->span_id, self->trace_flags, self->parent, self->start_ns,
                         self->end_ns, self->wall_offset_ns, count_or_none(counters->counters[CPU]),
                         count_or_none(counters->counters[QUEUE_WAIT]), counters->concurrency, count_or_none(age),
                         arguments[0], self->shapes, arguments[1]);
}

Run *new_run(PyTypeObject *type, PyObject *spec, PyObject *shapes, PyObject *source)
{
    Run *self = (Run *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
#define START_UNSET(name) self->name = Py_NewRef(Py_None);
    RUN_OBJECTS(START_UNSET)
    set_member(&self->spec, Py_NewRef(spec));
    set_member(&self->shapes, Py_NewRef(shapes));
    set_member(&self->source, Py_NewRef(source));
    self->is_blocking = 1;
    return self;
}

static PyObject *Run_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *spec, *shapes = Py_None, *source = Py_None;
    return PyArg_UnpackTuple(args, "Run", 1, 3, &spec, &shapes, &source) ? (PyObject *)new_run(type, spec, shapes, source)
                                                                         : NULL;
}

static int Run_traverse(Run *self, visitproc visit, void *arg)
{
    RUN_OBJECTS(VISIT)
    return 0;
}

static int Run_clear(Run *self)
{
    if (latest_run == self)
        latest_run = NULL;
    RUN_OBJECTS(CLEAR)
    return 0;
}

static void Run_dealloc(Run *self)
{
    PyObject_GC_UnTrack(self);
    Run_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef run_methods[] = {
    {"__enter__", (PyCFunction)Run_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))Run_exit, METH_FASTCALL, NULL},
    {"begin", (PyCFunction)Run_begin, METH_O, NULL},
    {"end", (PyCFunction)Run_end, METH_O, NULL},
    {"_native_recorder", (PyCFunction)Run_native_recorder, METH_NOARGS, NULL},
    {"_as_grouped", (PyCFunction)(void (*)(void))Run_as_grouped, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

#define MEMBER(python, type, name) {python, type, offsetof(Run, name), 0, NULL},
#define OBJECT_MEMBER(name) MEMBER("_" #name, T_OBJECT, name)
static PyMemberDef run_members[] = {
    RUN_OBJECTS(OBJECT_MEMBER)
    MEMBER("describe_jobs", T_OBJECT, describe_jobs)
    MEMBER("start_ns", T_LONGLONG, start_ns)
    MEMBER("end_ns", T_LONGLONG, end_ns)
    MEMBER("wall_offset_ns", T_LONGLONG, wall_offset_ns)
    MEMBER("_size", T_LONGLONG, size)
    MEMBER("detailed", T_BOOL, detailed)
    MEMBER("takes_jobs", T_BOOL, takes_jobs)
    MEMBER("_detail_undecided", T_BOOL, detail_undecided)
    MEMBER("_target_id", T_ULONGLONG, target_id)
    MEMBER("_trace_flags", T_INT, trace_flags)
    MEMBER("_is_open", T_BOOL, is_open)
    MEMBER("_is_notable", T_BOOL, is_notable)
    MEMBER("_is_blocking", T_BOOL, is_blocking)
    MEMBER("_is_remote", T_BOOL, is_remote)
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RunBaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.RunBase",
    .tp_basicsize = sizeof(Run),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = Run_new,
    .tp_traverse = (traverseproc)Run_traverse,
    .tp_clear = (inquiry)Run_clear,
    .tp_dealloc = (destructor)Run_dealloc,
    .tp_methods = run_methods,
    .tp_members = run_members,
};
