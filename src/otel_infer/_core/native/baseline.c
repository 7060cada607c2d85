/* The part of a model's baseline that an ordinary run reads and writes. _verdict/baseline.py has the rest. */
#include "core.h"

#include <structmember.h>

enum { TIMES, WIDE_TIMES, IS_SHORT_OF_CORES, MIN_NS, LARGEST, KNOTS }; /* as `publish_limits` lays them out */

/* Finds the typical duration for a size, as `Fit.typical` does, and checks the limit for that. */
int is_within_limit(const Baseline *self, double size, double duration, double work, double pause)
{
    PyObject *limits = self->limits;
    Py_ssize_t count = limits != NULL && PyBytes_Check(limits) ? PyBytes_GET_SIZE(limits) / (Py_ssize_t)sizeof(double) : 0;
    if (count < KNOTS + 2)
        return 0;
    const double *fields = (const double *)(const void *)PyBytes_AS_STRING(limits);
    const double *knot = fields + KNOTS, *last = fields + count - 2; /* each a size and a duration */
    while (knot < last && knot[0] < size)
        knot += 2;
    double typical = size > knot[0]           ? knot[1] * size / knot[0]
                     : knot == fields + KNOTS ? knot[1]
                                             : knot[-1] + (size - knot[-2]) / (knot[0] - knot[-2]) * (knot[1] - knot[-1]);
    /* A model's own time may vary widely, but that must not hide a pause. While cores are short, a wait is none. */
    int is_unpaused = pause <= typical * (fields[TIMES] - 1) || (fields[IS_SHORT_OF_CORES] && work <= typical);
    double times = fields[is_unpaused ? WIDE_TIMES : TIMES];
    return size <= fields[LARGEST] && duration <= Py_MAX(typical * times, typical + fields[MIN_NS]);
}

static PyObject *Baseline_is_within_limit(Baseline *self, PyObject *args)
{
    double size, duration, work, pause;
    if (!PyArg_ParseTuple(args, "dddd", &size, &duration, &work, &pause))
        return NULL;
    return PyBool_FromLong(is_within_limit(self, size, duration, work, pause));
}

static void Baseline_dealloc(Baseline *self)
{
    Py_CLEAR(self->limits);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"is_within_limit", (PyCFunction)Baseline_is_within_limit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"limits", T_OBJECT, offsetof(Baseline, limits), 0, NULL},
    {"large_size", T_DOUBLE, offsetof(Baseline, large_size), 0, NULL},
    {"ended_ns", T_LONGLONG, offsetof(Baseline, ended_ns), 0, NULL},
    {"is_slower", T_BOOL, offsetof(Baseline, is_slower), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject BaselineBaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_infer._core._native.BaselineBase",
    .tp_basicsize = sizeof(Baseline),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Baseline_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
