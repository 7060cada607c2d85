/* For the lists of members and names, each of which applies a macro to all of them. */
#pragma once

#define DECLARE(name) PyObject *name;
#define VISIT(name) Py_VISIT(self->name);
#define CLEAR(name) Py_CLEAR(self->name);
#define COPY(name) self->name = Py_NewRef(parsed.name);
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name)) &&
