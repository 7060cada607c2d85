/* Reads a run's vitals: the counters of its thread and its process, as it starts and as it ends. */
#include "recorder.h"

#ifdef __linux__
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>
#endif
#include <structmember.h>

#define UNKNOWN (-1)
#define MAX_COLLECTIONS 32
#define MIN_COLLECTION_NS 200000 /* Shorter ones are only added up. */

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
/* Reads a small file. It keeps the GIL, which a busy thread would not give back for 5 ms. No file stays
 * open, since a program that closes all its descriptors would leave us holding one of its own. */
static Py_ssize_t read_text(const char *path, char *text, size_t room)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    Py_ssize_t size = file < 0 ? -1 : read(file, text, room - 1);
    if (file >= 0)
        close(file);
    text[size < 0 ? 0 : size] = '\0';
    return size;
}

PyObject *read_counters(PyObject *Py_UNUSED(module), PyObject *path)
{
    char text[2048];
    const char *name = PyBytes_AsString(path);
    if (name == NULL)
        return NULL;
    read_text(name, text, sizeof text);
    return PyBytes_FromString(text);
}

/* Returns the thread's time on the run queue. That grows only with a switch, so most calls read no file. */
static int64_t queue_wait(int64_t switches, int64_t cpu)
{
    static _Thread_local int64_t last_switches = UNKNOWN, last_cpu, wait;
    if (switches != last_switches || cpu < last_cpu) { /* A forked child's counters start again. */
        char text[96], *rest;
        read_text("/proc/thread-self/schedstat", text, sizeof text);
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

static void read_all(int64_t *counters)
{
    for (int at = 0; at < COUNTERS; at++)
        counters[at] = UNKNOWN;
#ifdef CLOCK_THREAD_CPUTIME_ID
    struct timespec time;
    if (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0)
        counters[CPU] = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
#endif
    /* Another callback, or a finalizer, can hand the GIL over before a collection has ended. */
    counters[GC] = all_gc_ns + (collection_began ? now_ns() - collection_began : 0);
    counters[OWN_GC] = own_gc_ns;
#ifdef __linux__
    struct rusage usage;
    /* Some sandboxes answer with zeros, and no real thread has yet to fault or switch. */
    if (getrusage(RUSAGE_THREAD, &usage) == 0 && usage.ru_minflt + usage.ru_nvcsw + usage.ru_nivcsw) {
        counters[SYSTEM] = nanoseconds(usage.ru_stime);
        counters[VOLUNTARY] = usage.ru_nvcsw;
        counters[INVOLUNTARY] = usage.ru_nivcsw;
        counters[MINOR_FAULTS] = usage.ru_minflt;
        counters[MAJOR_FAULTS] = usage.ru_majflt;
        counters[QUEUE_WAIT] = queue_wait(usage.ru_nvcsw + usage.ru_nivcsw, counters[CPU]);
    }
    if (getrusage(RUSAGE_SELF, &usage) == 0) {
        counters[PROCESS_CPU] = nanoseconds(usage.ru_utime) + nanoseconds(usage.ru_stime);
        counters[PROCESS_INVOLUNTARY] = usage.ru_nivcsw;
    }
#endif
}

static PyObject *RunCounters_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    RunCounters *self = (RunCounters *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->thread = PyThread_get_thread_ident();
        read_all(self->counters);
        self->start_ns = now_ns();
    }
    return (PyObject *)self;
}

static PyObject *count_or_none(int64_t count)
{
    return count == UNKNOWN ? Py_NewRef(Py_None) : PyLong_FromLongLong(count);
}

void stop_counters(RunCounters *self)
{
    if (!self->end_ns) {
        int64_t now[COUNTERS];
        self->end_ns = now_ns();
        read_all(now);
        int moved = self->thread != PyThread_get_thread_ident();
        for (int at = 0; at < COUNTERS; at++) {
            int64_t before = self->counters[at];
            int known = before != UNKNOWN && now[at] >= before && !(moved && at < FIRST_OF_PROCESS);
            self->counters[at] = known ? now[at] - before : UNKNOWN;
        }
        /* The readings lie just outside the run. */
        self->counters[CPU] = Py_MIN(self->counters[CPU], self->end_ns - self->start_ns);
    }
}

static PyObject *RunCounters_stop(RunCounters *self, PyObject *Py_UNUSED(none))
{
    stop_counters(self);
    return count_or_none(self->counters[CPU]);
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
    .tp_methods = methods,
    .tp_members = members,
};
