/* Makes the usual outermost call, which is an eager inference on the CPU, as `_call_outermost` in
 * calls.py would. It leaves any other call to that. */
#include "exceptions.h"
#include "field.h"
#include "names.h"
#include "notes.h"

#define MIN_MASK_TOKENS 64 /* as in _model/symptoms.py */

/* The fields of `_Parts`, in calls.py. */
enum {
    GENERAL, OF_TORCH, IS_INFERENCE, MAY_USE_ACCELERATOR, COUNT_THREADS, HAS_GRADIENTS, CHECK_SHAPES, NOTE_MASK,
    RUN_TYPE, BLANK_CALL, OUTERMOST, FAIL_JOB, SOURCE_TYPE, PREPARE_JOBS, REPORT_FAULT,
    SLOT_NAME, CURRENT_STAGE, PARTS
};
#define PART(field) PyTuple_GET_ITEM(parts, field)
#define OF(field) PyTuple_GET_ITEM(PART(OF_TORCH), field - CURRENT_CALLBACK)

#define NAMES(X)                                                                                   \
    X(training) X(_is_replica) X(threads) X(_spec) X(symptoms) X(attention_mask) X(data) X(shape) X(is_cpu)  \
    X(_target_id) X(__enter__) X(__exit__) X(takes_jobs) X(detailed) X(begin) X(end) X(describe)    \
    X(describe_jobs) X(_native_recorder) X(close) X(clear_errors) X(reservations) X(_call_impl)
static struct {
    NAMES(DECLARE)
    PyObject *none; /* the name of a positional input */
} names;

/* The slots of `InstrumentedModel`, and then those of `OutermostCall`. */
#define FIELDS(X)                                                                                  \
    X(automatic) X(synchronize) X(traced) X(input_names) X(mode_dependent) X(_weight_owner) X(job_table) \
    X(fast_sites) X(sizer) X(model) X(run) X(sink) X(device) X(notes) X(call_indexes) \
    X(skips_jobs) X(fast_path) X(ended)
#define DEFINE(member) static Field member##_field = {.name = #member};
FIELDS(DEFINE)
static Field interceptors_model_field = {.name = "model"};

/* What one call has found out and made, in references that `release` drops. */
#define HELD(X) X(traced) X(input_names) X(inputs) X(shapes) X(operators) X(run) X(outer)
typedef struct {
    HELD(DECLARE)
    int has_device, has_large_mask, is_reserved;
} Call;

static void release(Call *call)
{
#define DROP(name) Py_XDECREF(call->name);
    HELD(DROP)
}

/* The functions from here to `prepare` return 0 for an unusual call, perhaps with an error set. */

static int answers(PyObject *function, PyObject *expected)
{
    return is_same(PyObject_CallNoArgs(function), expected) == 1;
}

static int is_in_eval_mode(PyObject *module)
{
    PyObject *dict = PyObject_GenericGetDict(module, NULL);
    int is_so = dict != NULL && PyDict_GetItem(dict, names.training) == Py_False && !PyDict_GetItem(dict, names._is_replica);
    Py_XDECREF(dict);
    return is_so;
}

/* Calls a member that is a weak reference. */
static PyObject *referent_of(PyObject *model, Field *field)
{
    PyObject *reference = field_of(model, field), *referent = reference == NULL ? NULL : PyObject_CallNoArgs(reference);
    Py_XDECREF(reference);
    return referent;
}

static int is_usual_model(PyObject *parts, PyObject *module, PyObject *model, PyObject *traced)
{
    PyObject *layer = NULL, *owner = NULL, *known = NULL, *threads = NULL;
    int is_usual = (layer = referent_of(model, &mode_dependent_field)) && (owner = referent_of(model, &_weight_owner_field))
                   && (known = PyObject_GetAttr(traced, names.threads)) && (threads = PyObject_CallNoArgs(PART(COUNT_THREADS)))
                   && owner != Py_None && PyObject_RichCompareBool(known, threads, Py_EQ) == 1
                   && is_same(field_of(model, &synchronize_field), Py_False) == 1
                   && (layer == Py_None || is_in_eval_mode(layer))
                   && (is_same(field_of(model, &automatic_field), Py_False) == 1 || is_in_eval_mode(module))
                   && runs_on_cpu(&OF(CURRENT_CALLBACK), owner, NULL, 0) == 1;
    Py_XDECREF(layer);
    Py_XDECREF(owner);
    Py_XDECREF(known);
    Py_XDECREF(threads);
    return is_usual;
}

static int is_large_mask(PyObject *name, PyObject *shape)
{
    return PyTuple_GET_SIZE(shape) == 2 && PyUnicode_Compare(name, names.attention_mask) == 0
           && PyLong_AsDouble(PyTuple_GET_ITEM(shape, 0)) * PyLong_AsDouble(PyTuple_GET_ITEM(shape, 1)) >= MIN_MASK_TOKENS;
}

/* Adds the name and the shape of a plain tensor, and passes over what is no tensor. */
static int add_input(PyObject *parts, Call *call, PyObject *name, PyObject *value)
{
    if (!Py_IS_TYPE(value, (PyTypeObject *)OF(TENSOR)))
        return !PyObject_TypeCheck(value, (PyTypeObject *)OF(TENSOR));
    Py_INCREF(name); /* An allocation can run code that changes the container which holds them. */
    Py_INCREF(value);
    PyObject *size = PyObject_GetAttr(value, names.shape);
    PyObject *shape = size != NULL && PyTuple_Check(size) ? PyTuple_GetSlice(size, 0, PY_SSIZE_T_MAX) : NULL;
    int is_plain = shape != NULL;
    PyErr_Clear(); /* A nested tensor has no shape. */
    for (Py_ssize_t axis = 0; is_plain && axis < PyTuple_GET_SIZE(shape); axis++)
        is_plain = PyLong_CheckExact(PyTuple_GET_ITEM(shape, axis));
    PyObject *named = is_plain ? PyTuple_Pack(2, name, shape) : NULL;
    is_plain = named != NULL && PyList_Append(call->inputs, named) == 0;
    call->has_large_mask |= is_plain && is_large_mask(name, shape);
    Py_DECREF(name);
    Py_DECREF(value);
    Py_XDECREF(size);
    Py_XDECREF(shape);
    Py_XDECREF(named);
    return is_plain;
}

/* A keyword or a key that the model does not declare is the caller's text, and is never exported. */
static PyObject *if_declared(Call *call, PyObject *key, PyObject *otherwise)
{
    return PyUnicode_CheckExact(key) && PySet_Contains(call->input_names, key) == 1 ? key : otherwise;
}

static int add_dict(PyObject *parts, Call *call, PyObject *name, PyObject *dict)
{
    PyObject *key, *item;
    int is_plain = dict != NULL && PyDict_Check(dict);
    Py_XINCREF(dict);
    for (Py_ssize_t at = 0, seen = 0; is_plain && seen++ < MAX_ITEMS && PyDict_Next(dict, &at, &key, &item);)
        is_plain = add_input(parts, call, if_declared(call, key, name), item);
    Py_XDECREF(dict);
    return is_plain;
}

/* Adds what `shapes_of` in shapes.py would find in one argument. The first tensor must be on the CPU. */
static int add_argument(PyObject *parts, Call *call, PyObject *name, PyObject *value)
{
    int is_plain = 1;
    if (Py_IS_TYPE(value, (PyTypeObject *)OF(TENSOR))) {
        is_plain = call->has_device++ || is_same(PyObject_GetAttr(value, names.is_cpu), Py_True) == 1;
    } else if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        for (Py_ssize_t at = 0; is_plain && at < Py_MIN(PySequence_Fast_GET_SIZE(value), MAX_ITEMS); at++)
            is_plain = add_input(parts, call, name, PySequence_Fast_GET_ITEM(value, at));
        return is_plain;
    } else if (PyObject_TypeCheck(value, (PyTypeObject *)OF(USER_DICT))) {
        PyObject *members = PyObject_GenericGetDict(value, NULL);
        is_plain = members != NULL && add_dict(parts, call, name, PyDict_GetItem(members, names.data));
        Py_XDECREF(members);
        return is_plain;
    } else if (PyDict_Check(value)) {
        return add_dict(parts, call, name, value);
    }
    return is_plain && add_input(parts, call, name, value);
}

/* `args` and `kwargs` are the interceptor's own, so nothing else can change them. */
static int read_shapes(PyObject *parts, Call *call, PyObject *args, PyObject *kwargs)
{
    PyObject *key, *value, *found;
    int is_plain = (call->inputs = PyList_New(0)) != NULL;
    for (Py_ssize_t at = 0; is_plain && at < PyTuple_GET_SIZE(args); at++)
        is_plain = add_argument(parts, call, names.none, PyTuple_GET_ITEM(args, at));
    for (Py_ssize_t at = 0; is_plain && PyDict_Next(kwargs, &at, &key, &value);)
        is_plain = PyUnicode_CheckExact(key) && add_argument(parts, call, if_declared(call, key, names.none), value);
    if (!is_plain || (found = PyList_AsTuple(call->inputs)) == NULL)
        return 0;
    call->shapes = PyObject_CallOneArg(PART(CHECK_SHAPES), found);
    Py_DECREF(found);
    return call->shapes != NULL;
}

static int note_mask(PyObject *parts, PyObject *traced, PyObject *args, PyObject *kwargs)
{
    PyObject *symptoms = PyObject_GetAttr(traced, names.symptoms);
    int is_done = symptoms != NULL
                  && is_same(PyObject_CallFunctionObjArgs(PART(NOTE_MASK), symptoms, args, kwargs, NULL), Py_None) == 1;
    Py_XDECREF(symptoms);
    return is_done;
}

/* Copies an instance that has only slots, which spares it its `__init__`. */
static PyObject *copy_of(PyObject *blank)
{
    PyObject *copy = Py_TYPE(blank)->tp_alloc(Py_TYPE(blank), 0);
    for (size_t at = sizeof(PyObject); copy != NULL && at < (size_t)Py_TYPE(blank)->tp_basicsize; at += sizeof(PyObject *))
        *(PyObject **)((char *)copy + at) = Py_XNewRef(*(PyObject **)((char *)blank + at));
    return copy;
}

static int make_run(PyObject *parts, Call *call, PyObject *module, PyObject *model)
{
    PyObject *table = field_of(model, &job_table_field), *device = field_of(PART(BLANK_CALL), &device_field);
    PyObject *spec = table && device ? PyObject_GetAttr(call->traced, names._spec) : NULL;
    PyObject *id = spec == NULL ? NULL : PyLong_FromVoidPtr(module);
    if (id != NULL)
        call->operators = table == Py_None ? Py_NewRef(table) : PyObject_CallFunctionObjArgs(PART(SOURCE_TYPE), table, device, NULL);
    int is_made = call->operators != NULL
                  && (call->run = PyObject_CallFunctionObjArgs(PART(RUN_TYPE), spec, call->shapes, call->operators, NULL))
                  && PyObject_SetAttr(call->run, names._target_id, id) == 0 && (call->outer = copy_of(PART(BLANK_CALL)))
                  && set_field(call->outer, &model_field, Py_NewRef(model))
                  && set_field(call->outer, &run_field, Py_NewRef(call->run))
                  && set_field(call->outer, &sink_field, Py_NewRef(table == Py_None ? call->run : call->operators));
    Py_XDECREF(table);
    Py_XDECREF(device);
    Py_XDECREF(spec);
    Py_XDECREF(id);
    return is_made;
}

/* Says whether a generation has reserved this module's next decode. Its earlier steps have then put the questions
 * that take Python to answer, and the answers hold until it ends. */
static int is_reserved(PyObject *parts, PyObject *module)
{
    PyObject *stage = NULL, *ready = NULL;
    if (PyContextVar_Get(PART(CURRENT_STAGE), Py_None, &stage) == 0 && stage != Py_None)
        ready = PyObject_GetAttr(stage, names.reservations);
    int has_any = ready != NULL && PyList_CheckExact(ready) && PyList_GET_SIZE(ready);
    PyObject *target = has_any ? PyTuple_GetItem(PyList_GET_ITEM(ready, PyList_GET_SIZE(ready) - 1), 0) : NULL;
    int is_so = target != NULL && PyLong_AsVoidPtr(target) == module;
    PyErr_Clear();
    Py_XDECREF(stage);
    Py_XDECREF(ready);
    return is_so;
}

static PyObject *checks_devices(PyObject *parts, const Call *call, PyObject *is_picked)
{
    static int may_use_accelerator = 1; /* as of the last time that it was asked */
    if (!call->is_reserved) {
        int may_not = is_same(PyObject_CallNoArgs(PART(MAY_USE_ACCELERATOR)), Py_False);
        may_use_accelerator = may_not != 1;
        if (may_not < 0)
            return NULL;
    }
    return PyBool_FromLong(may_use_accelerator || is_picked == Py_True);
}

static int prepare(PyObject *parts, Call *call, PyObject *module, PyObject *model, PyObject *args, PyObject *kwargs)
{
    return model != Py_None && PyTuple_CheckExact(args) && PyDict_CheckExact(kwargs) && answers(OF(CURRENT_CALLBACK), Py_None)
           && answers(OF(HAS_MODE), Py_False) && answers(PART(HAS_GRADIENTS), Py_False)
           && ((call->is_reserved = is_reserved(parts, module)) || answers(PART(IS_INFERENCE), Py_True))
           && (call->traced = field_of(model, &traced_field)) && is_usual_model(parts, module, model, call->traced)
           && (call->input_names = field_of(model, &input_names_field)) && read_shapes(parts, call, args, kwargs)
           && make_run(parts, call, module, model)
           && (!call->has_large_mask || call->is_reserved || note_mask(parts, call->traced, args, kwargs));
}

/* Logs the error that is set, if any. Returns 0 if a signal handler raised it, and so it is set again. */
static int is_swallowed(PyObject *parts, PyObject *module)
{
    if (!PyErr_Occurred())
        return 1;
    PyObject *error = caught();
    int is_logged = is_same(PyObject_CallFunctionObjArgs(PART(REPORT_FAULT), module, error, NULL), Py_None) == 1;
    Py_DECREF(error);
    return is_logged;
}

/* Replaces a function with one that has been given its next argument. */
static int bind(PyObject **function, PyObject *argument)
{
    Py_SETREF(*function, PyMethod_New(*function, argument));
    return *function != NULL;
}

/* Does what `_prepare_jobs` does for a run that records no operators. */
static void open_fast_path(PyObject *parts, Call *call, PyObject *model)
{
    PyObject *state = PyTuple_New(STATE_SIZE), *sizer = field_of(model, &sizer_field), *notes = PyDict_New();
    PyObject *describe = NULL;
#define PUT(field, value) (PyTuple_GET_ITEM(state, field) = (value))
#define GET(field) PyTuple_GET_ITEM(state, field)
    if (state != NULL && sizer != NULL && notes != NULL && PUT(SITES, field_of(model, &fast_sites_field))
        && PUT(RECORDER, PyObject_CallMethodNoArgs(call->run, names._native_recorder))
        && PUT(BEGIN, PyObject_GetAttr(call->run, names.begin)) && PUT(END, PyObject_GetAttr(call->run, names.end))
        && PUT(FAIL, PyMethod_New(PART(FAIL_JOB), call->run)) && PUT(NOTE_LOG, new_note_log(GET(SITES)))
        && PUT(IS_PICKED, PyObject_GetAttr(call->run, names.detailed))
        && PUT(CHECKS_DEVICES, checks_devices(parts, call, GET(IS_PICKED)))
        && (describe = PyObject_GetAttr(sizer, names.describe)) && bind(&describe, notes) && bind(&describe, GET(NOTE_LOG))
        && PyObject_SetAttr(call->run, names.describe_jobs, describe) == 0
        && set_field(call->outer, &call_indexes_field, Py_NewRef(GET(NOTE_LOG)))
        && set_field(call->outer, &notes_field, Py_NewRef(notes))) {
        for (int field = CURRENT_CALLBACK; field < STATE_SIZE; field++)
            PyTuple_SET_ITEM(state, field, Py_NewRef(OF(field)));
        set_field(call->outer, &fast_path_field, Py_NewRef(state));
    }
    Py_XDECREF(state);
    Py_XDECREF(sizer);
    Py_XDECREF(describe);
    Py_XDECREF(notes);
}

/* Makes the call itself, within its run, and with its state current. */
static PyObject *call_within(PyObject *parts, Call *call, PyObject *const *arguments)
{
    if (is_same(PyObject_GetAttr(call->run, names.takes_jobs), Py_True) == 1
        && set_field(call->outer, &skips_jobs_field, Py_NewRef(Py_False))) {
        if (call->operators == Py_None)
            open_fast_path(parts, call, arguments[1]);
        else
            Py_XDECREF(PyObject_CallFunctionObjArgs(PART(PREPARE_JOBS), call->outer, arguments[1], NULL));
    }
    PyObject *token = is_swallowed(parts, arguments[0]) ? PyContextVar_Set(PART(OUTERMOST), call->outer) : NULL;
    PyObject *output = token == NULL ? NULL : PyObject_Call(arguments[2], arguments[3], arguments[4]);
    PyObject *error = output == NULL ? caught() : NULL;
    /* A task that the call started keeps its state. */
    if (!set_field(call->outer, &ended_field, Py_NewRef(Py_True)) || !set_field(call->outer, &skips_jobs_field, Py_NewRef(Py_False))
        || !set_field(call->outer, &fast_path_field, Py_NewRef(Py_None)) || !set_field(call->outer, &notes_field, Py_NewRef(Py_None))
        || (token != NULL && PyContextVar_Reset(PART(OUTERMOST), token) < 0))
        PyErr_Clear();
    Py_XDECREF(token);
    return error == NULL ? output : raise_again(error);
}

/* Calls a method as a `finally` block would, after what gave this output or else the error that is set. */
static PyObject *then_call(PyObject *output, PyObject *owner, PyObject *method)
{
    PyObject *error = output == NULL ? caught() : NULL;
    PyObject *arguments[] = {owner, Py_None, error == NULL ? Py_None : error, Py_None};
    if (is_same(PyObject_VectorcallMethod(method, arguments, method == names.__exit__ ? 4 : 1, NULL), Py_None) < 0)
        Py_CLEAR(output);
    return error == NULL ? output : raise_again(error);
}

static PyObject *call_as_run(PyObject *parts, Call *call, PyObject *const *arguments)
{
    if (is_same(PyObject_CallMethodNoArgs(call->run, names.__enter__), call->run) < 0)
        return NULL;
    PyObject *output = call_within(parts, call, arguments);
    if (call->operators != Py_None)
        output = then_call(output, call->operators, names.close);
    output = then_call(output, call->run, names.__exit__);
    return call->operators == Py_None ? output : then_call(output, call->operators, names.clear_errors);
}

/* The arguments are a module, its model, what to call, and that call's `args` and `kwargs`. */
static PyObject *call_outermost(PyObject *parts, PyObject *const *arguments, Py_ssize_t count)
{
    Call call = {0};
    PyObject *output = NULL;
    if (count == 5 && prepare(parts, &call, arguments[0], arguments[1], arguments[3], arguments[4]))
        output = call_as_run(parts, &call, arguments);
    else if (is_swallowed(parts, count ? arguments[0] : Py_None))
        output = PyObject_Vectorcall(PART(GENERAL), arguments, (size_t)count, NULL);
    release(&call);
    return output;
}

/* The arguments are an interceptor, its module, and those of the call. */
static PyObject *intercept(PyObject *parts, PyObject *arguments, PyObject *keywords)
{
    PyObject *module = PyTuple_GetItem(arguments, 1), *dict = module == NULL ? NULL : PyObject_GenericGetDict(module, NULL);
    PyObject *call = NULL, *model = NULL, *args = NULL, *kwargs = NULL, *output = NULL;
    if (dict != NULL && !((call = Py_XNewRef(PyDict_GetItem(dict, PART(SLOT_NAME)))) && call != Py_None))
        Py_XSETREF(call, PyObject_GetAttr(module, names._call_impl));
    if (call != NULL && (model = field_of(PyTuple_GET_ITEM(arguments, 0), &interceptors_model_field))
        && (args = PyTuple_GetSlice(arguments, 2, PY_SSIZE_T_MAX)) && (kwargs = keywords ? Py_NewRef(keywords) : PyDict_New()))
        output = call_outermost(parts, (PyObject *[]){module, model, call, args, kwargs}, 5);
    Py_XDECREF(dict);
    Py_XDECREF(call);
    Py_XDECREF(model);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return output;
}

PyObject *outermost_callers(PyObject *Py_UNUSED(module), PyObject *parts)
{
    static PyMethodDef callers[] = {
        {"call_outermost", (PyCFunction)(void (*)(void))call_outermost, METH_FASTCALL, NULL},
        {"intercept", (PyCFunction)(void (*)(void))intercept, METH_VARARGS | METH_KEYWORDS, NULL},
    };
    if (!PyTuple_Check(parts) || PyTuple_GET_SIZE(parts) != PARTS || PyTuple_Size(PART(OF_TORCH)) != STATE_SIZE - CURRENT_CALLBACK)
        return PyErr_Format(PyExc_TypeError, "expected the parts that calls.py lists");
    if (!(NAMES(INTERN) (names.none = PyUnicode_InternFromString(""))))
        return NULL;
    return Py_BuildValue("NN", PyCFunction_New(&callers[0], parts), PyCFunction_New(&callers[1], parts));
}
