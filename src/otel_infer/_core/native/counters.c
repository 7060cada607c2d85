/* Reads a run's vitals: the counters of its thread and its process, as it starts and as it ends. */
#include "recorder.h"

#ifdef __linux__
#include <sys/resource.h>
#endif
#ifdef HAVE_FORK
#include <pthread.h>
#endif
#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#define HAS_DENORMAL_FLAG
#endif
#include <structmember.h>

#define MAX_COLLECTIONS 32
#define MIN_COLLECTION_NS 200000 /* Shorter ones are only added up. */
#define THREAD_SLOTS 4096

typedef struct {
    int64_t start, end;
    unsigned long thread;
} Collection;

#ifdef _MSC_VER
#define _Thread_local __declspec(thread)
#endif

/* The GIL guards these. */
static Collection collections[MAX_COLLECTIONS];
static unsigned collection_count;
static int64_t collection_began, all_gc_ns;
static _Thread_local int64_t own_gc_ns;

/* The runs under way. `run_ns` adds up the time of the outermost ones, and may wrap around. */
static struct {
    int all, outermost;
    unsigned forks;
    uint64_t run_ns;
    int64_t counted_until;
} under_way;

/* Each thread's CPU time within runs, by its system's id. A thread that wants a slot takes it over. */
typedef struct {
    unsigned long id;
    int64_t in_runs, open_since;
} ThreadTime;
static ThreadTime thread_times[THREAD_SLOTS];

static ThreadTime *own_thread_time(void)
{
    static _Thread_local unsigned long id;
    static _Thread_local unsigned forks;
#ifdef PY_HAVE_THREAD_NATIVE_ID
    if (!id || forks != under_way.forks) {
        id = PyThread_get_thread_native_id(), forks = under_way.forks;
        thread_times[id % THREAD_SLOTS].id = 0; /* A thread that has ended may have had this id. */
    }
#endif
    ThreadTime *own = &thread_times[id % THREAD_SLOTS];
    if (own->id != id)
        *own = (ThreadTime){id, 0, 0};
    return own;
}

int64_t cpu_in_runs(unsigned long id, int64_t cpu)
{
    ThreadTime time = thread_times[id % THREAD_SLOTS];
    return time.id != id ? 0 : time.in_runs + (time.open_since ? cpu - time.open_since : 0);
}

static PyObject *asyncio_name, *running_loop;

static void count_runs(int kind, int change, int64_t now)
{
    under_way.run_ns += (uint64_t)under_way.outermost * (uint64_t)(now - under_way.counted_until);
    under_way.counted_until = now;
    under_way.all += change * (kind != NO_RUN);
    under_way.outermost += change * (kind >= OUTERMOST_RUN);
}

#ifdef HAVE_FORK
/* The other threads' runs never end in the child. */
static void forget_runs(void)
{
    under_way.all = under_way.outermost = 0;
    under_way.forks++;
}
#endif

int prepare_counters(void)
{
#ifdef HAVE_FORK
    pthread_atfork(NULL, NULL, forget_runs);
#endif
    return (asyncio_name = PyUnicode_InternFromString("_asyncio")) == NULL ? -1 : 0;
}

/* Says whether this thread has a running asyncio loop. It executes no Python, and imports nothing. */
static int has_running_loop(void)
{
    if (running_loop == NULL) {
        PyObject *module = PyDict_GetItem(PyImport_GetModuleDict(), asyncio_name);
        if (module == NULL)
            return 0;
        running_loop = PyObject_GetAttrString(module, "_get_running_loop");
    }
    PyObject *loop = running_loop == NULL ? NULL : PyObject_CallNoArgs(running_loop);
    if (loop == NULL)
        PyErr_Clear();
    Py_XDECREF(loop);
    return loop != NULL && loop != Py_None;
}

/* Python changes this whenever the thread enters a context, as a loop does for each step of a task. */
static uint64_t context_version(void)
{
    return PyThreadState_Get()->context_ver;
}

/* Times the collector, from gc.callbacks. A callback in Python would run signal handlers, and lose what they raise. */
PyObject *on_collection(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    int64_t now = now_ns(), began = collection_began;
    int starts = count > 0 && PyUnicode_Check(arguments[0])
                 && PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0;
    collection_began = starts ? now : 0;
    if (!starts && began) {
        all_gc_ns += now - began;
        own_gc_ns += now - began;
        if (now - began >= MIN_COLLECTION_NS)
            collections[collection_count++ % MAX_COLLECTIONS] =
                (Collection){began, now, PyThread_get_thread_ident()};
    }
    Py_RETURN_NONE;
}

#ifdef __linux__
/* Returns the thread's time on the run queue. That grows only with a switch, so most calls read no file. */
static int64_t queue_wait(int64_t switches, int64_t cpu)
{
    static _Thread_local int64_t last_switches = UNKNOWN, last_cpu, wait;
    if (switches != last_switches || cpu < last_cpu) { /* A forked child's counters start again. */
        char text[96], *rest;
        read_own_schedstat(text, sizeof text);
        (void)strtoll(text, &rest, 10);
        wait = strtoll(rest, &rest, 10);
        if (strtoll(rest, NULL, 10) == 0) /* A kernel that does not count gives zeros. */
            wait = UNKNOWN;
        last_switches = switches;
    }
    last_cpu = cpu;
    return wait;
}

static int64_t nanoseconds(struct timeval time)
{
    return (int64_t)time.tv_sec * 1000000000 + time.tv_usec * 1000;
}
#endif

static void read_thread_clock(int64_t *counters)
{
#ifdef CLOCK_THREAD_CPUTIME_ID
    struct timespec time;
    if (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0)
        counters[CPU] = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
#else
    (void)counters;
#endif
}

static void read_thread_usage(int64_t *counters)
{
#ifdef __linux__
    struct rusage usage;
    /* Some sandboxes answer with zeros, and no real thread has yet to fault or switch. */
    if (getrusage(RUSAGE_THREAD, &usage) == 0 && usage.ru_minflt + usage.ru_nvcsw + usage.ru_nivcsw) {
        counters[SYSTEM] = nanoseconds(usage.ru_stime);
        counters[VOLUNTARY] = usage.ru_nvcsw;
        counters[INVOLUNTARY] = usage.ru_nivcsw;
        counters[MINOR_FAULTS] = usage.ru_minflt;
        counters[MAJOR_FAULTS] = usage.ru_majflt;
        counters[QUEUE_WAIT] = queue_wait(usage.ru_nvcsw + usage.ru_nivcsw, nanoseconds(usage.ru_utime) + counters[SYSTEM]);
    }
#else
    (void)counters;
#endif
}

/* Asking for CPU time makes the kernel see that a slice is used up, and preempt the thread. So that is done
 * furthest from the run, whose switches and waits are then its own. */
static void read_all(int64_t *counters, int with_thread, int is_start)
{
    for (int at = 0; at < COUNTERS; at++)
        counters[at] = UNKNOWN;
    if (with_thread)
        (is_start ? read_thread_clock : read_thread_usage)(counters);
    /* Another callback, or a finalizer, can hand the GIL over before a collection has ended. */
    counters[GC] = all_gc_ns + (collection_began ? now_ns() - collection_began : 0);
    counters[OWN_GC] = own_gc_ns;
#ifdef __linux__
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) == 0) {
        counters[PROCESS_CPU] = nanoseconds(usage.ru_utime) + nanoseconds(usage.ru_stime);
        counters[PROCESS_INVOLUNTARY] = usage.ru_nivcsw;
    }
#endif
    if (with_thread)
        (is_start ? read_thread_usage : read_thread_clock)(counters);
}

PyObject *start_counters(int kind)
{
    RunCounters *self = (RunCounters *)RunCountersType.tp_alloc(&RunCountersType, 0);
    if (self == NULL)
        return NULL;
    self->thread = kind == REMOTE_RUN ? 0 : PyThread_get_thread_ident();
    self->is_in_loop = (char)(kind < DETACHED_RUN && has_running_loop());
    self->context_version = context_version();
#ifdef HAS_DENORMAL_FLAG
    /* The flag is sticky. The program gets its own back at the end. */
    if (kind < DETACHED_RUN && (self->outer_flags = _mm_getcsr() & _MM_EXCEPT_DENORM))
        _mm_setcsr(_mm_getcsr() & ~self->outer_flags);
#endif
    read_all(self->counters, kind != REMOTE_RUN, 1);
    count_runs(self->kind = kind, 1, self->start_ns = now_ns());
    self->concurrency = under_way.all;
    self->run_ns = under_way.run_ns;
    self->forks = under_way.forks;
    ThreadTime *own = own_thread_time();
    if ((self->times_thread = kind == OUTERMOST_RUN || (kind == NESTED_RUN && !own->open_since)))
        own->open_since = self->counters[CPU];
    return (PyObject *)self;
}

static PyObject *RunCounters_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int kind;
    return PyArg_ParseTuple(args, "i", &kind) ? start_counters(kind) : NULL;
}

/* Takes the run out of those under way, and returns for how long the others ran meanwhile. */
static int64_t leave_runs(RunCounters *self, int64_t now)
{
    if (self->forks != under_way.forks)
        return UNKNOWN;
    count_runs(self->kind, -1, now);
    return Py_MAX(0, (int64_t)(under_way.run_ns - self->run_ns) - (now - self->start_ns));
}

static void RunCounters_dealloc(RunCounters *self)
{
    if (!self->end_ns)
        leave_runs(self, now_ns());
    Py_TYPE(self)->tp_free(self);
}

void stop_counters(RunCounters *self)
{
    if (!self->end_ns) {
        int64_t now[COUNTERS];
        self->end_ns = now_ns();
        int moved = self->thread != PyThread_get_thread_ident();
        read_all(now, !moved, 0);
        for (int at = 0; at < COUNTERS; at++) {
            int64_t before = self->counters[at];
            int known = before != UNKNOWN && now[at] >= before && !(moved && at < FIRST_OF_PROCESS);
            self->counters[at] = known ? now[at] - before : UNKNOWN;
        }
        /* The readings lie just outside the run. */
        int64_t duration = self->end_ns - self->start_ns, cpu = Py_MIN(self->counters[CPU], duration);
        self->counters[CPU] = cpu;
        self->counters[QUEUE_WAIT] = Py_MIN(self->counters[QUEUE_WAIT], duration - Py_MAX(cpu, 0));
        self->counters[OVERLAP] = leave_runs(self, self->end_ns);
        if (moved || self->kind == DETACHED_RUN)
            return;
        if (self->times_thread) {
            ThreadTime *own = own_thread_time();
            own->in_runs += own->open_since ? now[CPU] - own->open_since : 0;
            own->open_since = 0;
        }
        self->counters[BLOCKS_LOOP] = self->is_in_loop && self->context_version == context_version();
#ifdef HAS_DENORMAL_FLAG
        self->counters[DENORMALS] = (_mm_getcsr() & _MM_EXCEPT_DENORM) != 0;
        if (self->outer_flags)
            _mm_setcsr(_mm_getcsr() | self->outer_flags);
#endif
    }
}

static PyObject *RunCounters_stop(RunCounters *self, PyObject *Py_UNUSED(none))
{
    stop_counters(self);
    Py_RETURN_NONE;
}

static PyObject *RunCounters_stop_elsewhere(RunCounters *self, PyObject *argument)
{
    long long at_ns = PyLong_AsLongLong(argument);
    if (at_ns == -1 && PyErr_Occurred())
        return NULL;
    if (!self->end_ns) {
        self->thread = 0;
        stop_counters(self);
        if (self->start_ns <= at_ns && at_ns < self->end_ns) {
            /* The process's counters have gone on since. */
            if (self->end_ns - at_ns > (at_ns - self->start_ns) / 10)
                for (int at = 0; at < COUNTERS; at++)
                    self->counters[at] = UNKNOWN;
            self->end_ns = at_ns;
        }
    }
    Py_RETURN_NONE;
}

static PyObject *RunCounters_counts(RunCounters *self, PyObject *Py_UNUSED(none))
{
    PyObject *counts = PyTuple_New(COUNTERS);
    for (int at = 0; counts != NULL && at < COUNTERS; at++) {
        PyObject *count = count_or_none(self->counters[at]);
        if (count == NULL)
            Py_CLEAR(counts);
        else
            PyTuple_SET_ITEM(counts, at, count);
    }
    return counts;
}

static PyObject *RunCounters_figures(RunCounters *self, PyObject *Py_UNUSED(none))
{
    return Py_BuildValue("NNi", count_or_none(self->counters[CPU]), count_or_none(self->counters[QUEUE_WAIT]),
                         self->concurrency);
}

static PyObject *RunCounters_collections(RunCounters *self, PyObject *Py_UNUSED(none))
{
    PyObject *found = PyList_New(0);
    for (int at = 0; found != NULL && at < MAX_COLLECTIONS; at++) {
        Collection gc = collections[at];
        if (gc.thread != self->thread || gc.start < self->start_ns || gc.end > self->end_ns)
            continue;
        PyObject *times = Py_BuildValue("LL", (long long)gc.start, (long long)gc.end);
        if (times == NULL || PyList_Append(found, times) < 0)
            Py_CLEAR(found);
        Py_XDECREF(times);
    }
    return found;
}

static PyMethodDef methods[] = {
    {"stop", (PyCFunction)RunCounters_stop, METH_NOARGS, NULL},
    {"stop_elsewhere", (PyCFunction)RunCounters_stop_elsewhere, METH_O, NULL},
    {"counts", (PyCFunction)RunCounters_counts, METH_NOARGS, NULL},
    {"figures", (PyCFunction)RunCounters_figures, METH_NOARGS, NULL},
    {"collections", (PyCFunction)RunCounters_collections, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"start_ns", T_LONGLONG, offsetof(RunCounters, start_ns), READONLY, NULL},
    {"end_ns", T_LONGLONG, offsetof(RunCounters, end_ns), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RunCountersType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.RunCounters",
    .tp_basicsize = sizeof(RunCounters),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = RunCounters_new,
    .tp_dealloc = (destructor)RunCounters_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
