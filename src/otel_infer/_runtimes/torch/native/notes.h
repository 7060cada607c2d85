/* `NoteLog`, in which one run notes the types and shapes of its calls' tensors with no object for each call. */
#pragma once
#include "fast_path.h"

#define NOT_NOTED (-1)

extern PyTypeObject NoteLogType;

int init_notes(void);
/* Returns a log for the jobs of this `Sites`, which it keeps alive. */
PyObject *new_note_log(PyObject *sites);
/* Numbers the next call that is a job, as `next` does for those that Python makes. */
Py_ssize_t next_call_index(PyObject *log);
/* Notes a call's inputs, and returns where. `is_late` says that the call may have changed a list or a dict. */
Py_ssize_t note_inputs(PyObject *state, PyObject *module, PyObject *const *values, Py_ssize_t count, int is_late);
/* Completes the note whose inputs are there. Neither function leaves an error set. */
void note_output(PyObject *state, Py_ssize_t inputs, Py_ssize_t index, PyObject *job, PyObject *output);
