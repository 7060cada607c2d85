/* Has a run join and leave its stage: here if the stage has reserved it a place, and otherwise in Python. */
#include "run.h"

/* The fields of `Reservation`, in _run/stage.py. */
enum { TARGET, PLAN, STEP_PLAN, SPAN, PARENT, PARENT_START, WALL_OFFSET, MODEL, NOTE_RUN, ROLE, IMPLICIT_SHAPES, FIELDS };
#define RESERVED(field) PyTuple_GET_ITEM(reservation, field)

#define NAMES(X) X(reservations) X(_join_stage) X(_leave_stage) X(_modified)
static struct {
    NAMES(DECLARE)
} names;

int intern_stage_names(void)
{
    return NAMES(INTERN) 1 ? 0 : -1;
}

/* Takes the stage's next reservation if that is for such a run, and gives the run its place. */
static int take_reservation(Run *self, PyObject *plan, PyObject *stage, PyObject *span)
{
    PyObject *ready = PyObject_GetAttr(stage, names.reservations), *in_stage = NULL;
    Py_ssize_t count = ready != NULL && PyList_CheckExact(ready) ? PyList_GET_SIZE(ready) : 0;
    PyObject *reservation = Py_NewRef(count ? PyList_GET_ITEM(ready, count - 1) : Py_None);
    int is_taken = PyTuple_Check(reservation) && PyTuple_GET_SIZE(reservation) == FIELDS && RESERVED(PLAN) == plan
                   && RESERVED(SPAN) == span && PyLong_AsUnsignedLongLongMask(RESERVED(TARGET)) == self->target_id
                   && PySequence_DelItem(ready, count - 1) == 0 && (in_stage = PyTuple_Pack(2, stage, RESERVED(ROLE)));
    if (is_taken) {
        Py_XSETREF(self->in_stage, in_stage);
        Py_XSETREF(self->reservation, Py_NewRef(reservation));
        Py_XSETREF(self->role, Py_NewRef(RESERVED(ROLE)));
        Py_XSETREF(self->implicit_shapes, Py_NewRef(RESERVED(IMPLICIT_SHAPES)));
        Py_XSETREF(self->parent, Py_NewRef(RESERVED(PARENT)));
        Py_XSETREF(self->parent_start, Py_NewRef(RESERVED(PARENT_START)));
        self->wall_offset_ns = PyLong_AsLongLong(RESERVED(WALL_OFFSET));
    }
    Py_DECREF(reservation);
    Py_XDECREF(ready);
    PyErr_Clear();
    return is_taken;
}

PyObject *join_stage(Run *self, PyObject *plan, PyObject *stage, PyObject *span)
{
    if (take_reservation(self, plan, stage, span))
        return Py_NewRef(PyTuple_GET_ITEM(self->reservation, STEP_PLAN));
    return PyObject_CallMethodObjArgs((PyObject *)self, names._join_stage, plan, stage, span, NULL);
}

/* Does what `Stage.note_run` does, for a reserved run that has nothing else to tell. */
static int note_run(Run *self, PyObject *size)
{
    PyObject *reservation = self->reservation, *modified = NULL, *noted = NULL;
    int is_noted = IS_SET(reservation) && !self->detailed
                   && (modified = PyObject_GetAttr((PyObject *)self, names._modified)) == Py_None
                   && (noted = PyTuple_Pack(4, RESERVED(MODEL), RESERVED(ROLE), size, self->counters))
                   && succeeded(PyObject_CallOneArg(RESERVED(NOTE_RUN), noted));
    Py_XDECREF(modified);
    Py_XDECREF(noted);
    PyErr_Clear();
    return is_noted;
}

int leave_stage(Run *self, double elements)
{
    PyObject *size = PyLong_FromDouble(elements);
    int has_left = size != NULL
                   && (note_run(self, size) || succeeded(PyObject_CallMethodOneArg((PyObject *)self, names._leave_stage, size)));
    Py_XDECREF(size);
    Py_XSETREF(self->reservation, Py_NewRef(Py_None));
    return has_left;
}
