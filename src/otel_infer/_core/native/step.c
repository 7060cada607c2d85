/* Begins and ends an engine's steps in turn, and an ordinary decode without executing any Python.
 *
 * `Step` in _adapters/engine.py is the whole life cycle. Its `_start` and `_stop` take any other step.
 */
#include "exceptions.h"
#include "run.h"

#include <structmember.h>

#define MAX_STEPS_IN_FLIGHT 64 /* as in _core/fallback */

/* The fields of `_Steady`, in _adapters/engine.py. */
enum { RUN_TYPE, SPEC, SIZE, DECODES, LEAST_CONTEXT, MOST_CONTEXT, RUNS_ELSEWHERE, NO_PROMPT, ALL_DECODES, STEADY_FIELDS };

#define NAMES(X)                                                                                   \
    X(_start) X(_stop) X(_report) X(_end_oldest) X(_in_flight) X(_steady) X(_ledger) X(_verdict)    \
    X(step_began_ns) X(busy_ns) X(context)
static struct {
    NAMES(DECLARE)
} names;

int intern_step_names(void)
{
    return NAMES(INTERN) 1 ? 0 : -1;
}

#define STEP_OBJECTS(X) X(engine) X(tokens) X(context_tokens) X(admitted) X(preempted) X(source) X(variables) \
    X(run) X(steady_run) /* the same, if it was started here */
typedef struct {
    PyObject_HEAD
    STEP_OBJECTS(DECLARE)
} Step;

#define STEADY(field) PyTuple_GET_ITEM(steady, field)

/* Returns -1 for anything but a plain integer of a plausible size. */
static long long plain_count(PyObject *count)
{
    int overflow;
    long long value = PyLong_CheckExact(count) ? PyLong_AsLongLongAndOverflow(count, &overflow) : -1;
    return value > INT32_MAX ? -1 : value;
}

static int is_like(Step *self, PyObject *steady)
{
    if (!PyTuple_Check(steady) || PyTuple_GET_SIZE(steady) != STEADY_FIELDS || PyObject_IsTrue(self->admitted)
        || PyObject_IsTrue(self->preempted) || !PyDict_CheckExact(self->tokens) || PyDict_GET_SIZE(self->tokens) < 2)
        return 0;
    long long total = 0, context = plain_count(self->context_tokens);
    PyObject *count;
    for (Py_ssize_t at = 0; PyDict_Next(self->tokens, &at, NULL, &count); total += plain_count(count))
        if (plain_count(count) < 0)
            return 0;
    return total == plain_count(STEADY(DECODES)) && context >= 0 && plain_count(STEADY(LEAST_CONTEXT)) <= context
           && context <= plain_count(STEADY(MOST_CONTEXT));
}

/* Returns the run of a decode that is like the one before it. Otherwise NULL, perhaps with an error. */
static Run *new_steady_run(Step *self)
{
    PyObject *steady = PyObject_GetAttr(self->engine, names._steady);
    PyObject *length = steady != NULL && is_like(self, steady) ? PyTuple_Pack(1, self->context_tokens) : NULL;
    PyObject *context = length == NULL ? NULL : PyTuple_Pack(2, names.context, length);
    PyObject *shapes = context == NULL ? NULL : PyTuple_Pack(3, STEADY(NO_PROMPT), STEADY(ALL_DECODES), context);
    Run *run = shapes == NULL ? NULL : new_run((PyTypeObject *)STEADY(RUN_TYPE), STEADY(SPEC), shapes, self->source);
    if (run != NULL) {
        run->size = plain_count(STEADY(SIZE));
        run->is_blocking = 0;
        run->is_remote = STEADY(RUNS_ELSEWHERE) == Py_True;
    }
    Py_XDECREF(length);
    Py_XDECREF(context);
    Py_XDECREF(shapes);
    Py_XDECREF(steady);
    return run;
}

/* Writes in the ledger when the step under way began, or else 0, and adds to its busy time. */
static int update_ledger(Step *self, long long began_ns, long long busy_ns)
{
    PyObject *ledger = PyObject_GetAttr(self->engine, names._ledger);
    PyObject *before = ledger == NULL ? NULL : PyObject_GetAttr(ledger, names.busy_ns);
    PyObject *busy = before == NULL ? NULL : PyLong_FromLongLong(PyLong_AsLongLong(before) + busy_ns);
    PyObject *began = busy == NULL ? NULL : PyLong_FromLongLong(began_ns);
    int is_done = began != NULL && PyObject_SetAttr(ledger, names.busy_ns, busy) == 0
                  && PyObject_SetAttr(ledger, names.step_began_ns, began) == 0;
    Py_XDECREF(ledger);
    Py_XDECREF(before);
    Py_XDECREF(busy);
    Py_XDECREF(began);
    return is_done;
}

/* From here on, a result of 0 means that a signal handler has raised. */
static int start(Step *self, PyObject *Py_UNUSED(error))
{
    Run *run = new_steady_run(self);
    if (run == NULL)
        return PyErr_Clear(), succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._start));
    Py_XSETREF(self->run, Py_NewRef(run));
    Py_XSETREF(self->steady_run, (PyObject *)run);
    return start_run(run) && update_ledger(self, run->start_ns, 0);
}

static int stop(Step *self, PyObject *error)
{
    Run *run = (Run *)self->steady_run;
    if (!IS_SET(self->steady_run))
        return succeeded(PyObject_CallMethodObjArgs((PyObject *)self, names._stop, self->run, error, NULL));
    if (!end_run(run, error) || !update_ledger(self, 0, run->end_ns - run->start_ns))
        return 0;
    PyObject *verdict = PyObject_GetAttr((PyObject *)run, names._verdict);
    return succeeded(verdict)
           && (verdict == Py_None || succeeded(PyObject_CallMethodObjArgs((PyObject *)self, names._report, run, error, NULL)));
}

/* Acts in the step's own context, so that the caller's stays as it is. */
static int in_own_context(int (*action)(Step *, PyObject *), Step *self, PyObject *error)
{
    if (PyContext_Enter(self->variables) < 0)
        return 0;
    Py_INCREF(self);
    int is_done = action(self, error);
    is_done &= PyContext_Exit(self->variables) == 0;
    Py_DECREF(self);
    return is_done;
}

/* Starts the first step that computes anything. Those before it need not be ended. */
static int start_first(PyObject *in_flight)
{
    while (PyList_GET_SIZE(in_flight)) {
        if (!in_own_context(start, (Step *)PyList_GET_ITEM(in_flight, 0), NULL))
            return 0;
        if (!PyList_GET_SIZE(in_flight) || IS_SET(((Step *)PyList_GET_ITEM(in_flight, 0))->run))
            return 1;
        PyList_SetSlice(in_flight, 0, 1, NULL);
    }
    return 1;
}

/* Returns the engine's list, to which only `begin` adds. */
static PyObject *steps_in_flight(Step *self)
{
    PyObject *steps = PyObject_GetAttr(self->engine, names._in_flight);
    if (steps != NULL && !PyList_CheckExact(steps))
        Py_SETREF(steps, PyErr_Format(PyExc_TypeError, "expected a list of steps"));
    return steps;
}

/* Ends the steps up to this one, and starts the next. */
static int end_through(Step *self, PyObject *in_flight, PyObject *error)
{
    int is_done = 1;
    while (is_done && PySequence_Contains(in_flight, (PyObject *)self) == 1) {
        Step *first = (Step *)Py_NewRef(PyList_GET_ITEM(in_flight, 0));
        is_done = PyList_SetSlice(in_flight, 0, 1, NULL) == 0 && (!IS_SET(first->run) || in_own_context(stop, first, error))
                  && start_first(in_flight);
        Py_DECREF(first);
    }
    return is_done;
}

static int enqueue(Step *self, PyObject *in_flight)
{
    if (PyList_GET_SIZE(in_flight) >= MAX_STEPS_IN_FLIGHT && !succeeded(PyObject_CallMethodNoArgs((PyObject *)self, names._end_oldest)))
        return 0;
    PyObject *variables = PyContext_New();
    if (variables == NULL)
        return 0;
    Py_XSETREF(self->variables, variables);
    if (PyList_Append(in_flight, (PyObject *)self) == 0 && (PyList_GET_SIZE(in_flight) > 1 || start_first(in_flight)))
        return 1;
    PyObject *interruption = caught(); /* Its caller may never end it, and the next would wait for it. */
    end_through(self, in_flight, interruption);
    return raise_again(interruption) != NULL;
}

static PyObject *Step_begin(Step *self, PyObject *Py_UNUSED(none))
{
    PyObject *in_flight = steps_in_flight(self);
    int is_done = in_flight != NULL && (IS_SET(self->variables) || enqueue(self, in_flight));
    Py_XDECREF(in_flight);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *Step_end(Step *self, PyObject *args, PyObject *keywords)
{
    PyObject *error = Py_None;
    if ((PyTuple_GET_SIZE(args) || keywords != NULL)
        && !PyArg_ParseTupleAndKeywords(args, keywords, "|O:end", (char *[]){"error", NULL}, &error))
        return NULL;
    PyObject *in_flight = steps_in_flight(self);
    int is_done = in_flight != NULL && end_through(self, in_flight, error);
    Py_XDECREF(in_flight);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *Step_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Step parsed = {.variables = Py_None, .run = Py_None, .steady_run = Py_None};
    if (!PyArg_UnpackTuple(args, "Step", 6, 6, &parsed.engine, &parsed.tokens, &parsed.context_tokens, &parsed.admitted,
                           &parsed.preempted, &parsed.source))
        return NULL;
    Step *self = (Step *)type->tp_alloc(type, 0);
    if (self != NULL) {
        STEP_OBJECTS(COPY)
    }
    return (PyObject *)self;
}

/* There is no tp_clear: a cycle can be broken at the engine's list, or at the run. */
static int Step_traverse(Step *self, visitproc visit, void *arg)
{
    STEP_OBJECTS(VISIT)
    return 0;
}

static void Step_dealloc(Step *self)
{
    PyObject_GC_UnTrack(self);
    STEP_OBJECTS(CLEAR)
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)Step_begin, METH_NOARGS, NULL},
    {"end", (PyCFunction)(void (*)(void))Step_end, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

#define MEMBER(name) {"_" #name, T_OBJECT, offsetof(Step, name), READONLY, NULL},
static PyMemberDef members[] = {
    MEMBER(engine) MEMBER(tokens) MEMBER(context_tokens) MEMBER(admitted) MEMBER(preempted) MEMBER(source) MEMBER(variables)
    {"run", T_OBJECT, offsetof(Step, run), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject StepBaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.StepBase",
    .tp_basicsize = sizeof(Step),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = Step_new,
    .tp_traverse = (traverseproc)Step_traverse,
    .tp_dealloc = (destructor)Step_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
