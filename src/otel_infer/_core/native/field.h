/* Reads or sets a member of one of our own classes. A lookup by name touches a dozen cold cache lines, so
 * the offset of a member that is in `__slots__` is cached. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

typedef struct {
    PyTypeObject *type;
    Py_ssize_t offset;
    const char *name;
} Field;

static void find_field(PyObject *owner, Field *field)
{
    PyObject *members = Py_TYPE(owner)->tp_dict; /* A built-in type may have none. */
    PyObject *member = members == NULL ? NULL : PyDict_GetItemString(members, field->name);
    if (member != NULL && Py_IS_TYPE(member, &PyMemberDescr_Type)
        && ((PyMemberDescrObject *)member)->d_member->type == T_OBJECT_EX) {
        field->offset = ((PyMemberDescrObject *)member)->d_member->offset;
        Py_XSETREF(field->type, (PyTypeObject *)Py_NewRef(Py_TYPE(owner)));
    }
}

/* Returns a new reference to the member, as PyObject_GetAttr does. */
static inline PyObject *field_of(PyObject *owner, Field *field)
{
    PyObject *value = Py_IS_TYPE(owner, field->type) ? *(PyObject **)((char *)owner + field->offset) : NULL;
    return value != NULL ? Py_NewRef(value) : (find_field(owner, field), PyObject_GetAttrString(owner, field->name));
}

/* Gives the member a new reference. Returns 0 on an error, or if the value is NULL. */
static inline int set_field(PyObject *owner, Field *field, PyObject *value)
{
    if (value == NULL)
        return 0;
    if (Py_IS_TYPE(owner, field->type)) {
        Py_XSETREF(*(PyObject **)((char *)owner + field->offset), value);
        return 1;
    }
    find_field(owner, field);
    int is_set = PyObject_SetAttrString(owner, field->name, value) == 0;
    Py_DECREF(value);
    return is_set;
}
