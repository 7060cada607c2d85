/* Skims one of ONNX Runtime's profiles. It interprets no text, and declines anything unusual. */
#include "core.h"

#include <string.h>

/* Reading stops at the NUL that ends every bytes object, since no rule accepts one. */
typedef const char *Cursor; /* NULL once declined */

typedef struct {
    const char *start;
    size_t size;
} Text;

#define TEXT(literal) {literal, sizeof(literal) - 1}
enum { TS, DUR, TID, NAME, ARGS, FIRST_ARGUMENT, FIELDS = FIRST_ARGUMENT + 7 };
static const Text keys[FIELDS] = {
    TEXT("ts"), TEXT("dur"), TEXT("tid"), TEXT("name"), TEXT("args"),
    TEXT("op_name"), TEXT("provider"), TEXT("activation_size"), TEXT("parameter_size"),
    TEXT("output_size"), TEXT("input_type_shape"), TEXT("output_type_shape"),
};

static inline Cursor past_space(Cursor at)
{
    while (*at == ' ' || *at == '\n' || *at == '\r')
        at++;
    return at;
}

static inline Cursor past_string(Cursor at)
{
    at = strchr(at + 1, '"');
    return at == NULL ? NULL : at + 1;
}

static inline Cursor past_value(Cursor at)
{
    if (*at >= '0' && *at <= '9') {
        while (*at >= '0' && *at <= '9')
            at++;
        return at;
    }
    if (*at == '"')
        return past_string(at);
    if (*at != '[' && *at != '{')
        return NULL;
    Py_ssize_t depth = 0;
    do {
        depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
        at = *at == '"' ? past_string(at) : *at ? at + 1 : NULL;
    } while (at != NULL && depth > 0);
    return at;
}

/* Notes the values of the keys from `first` up to `last`. Of `args`, only that it is there. */
static Cursor past_object(Cursor at, int first, int last, Text *found)
{
    if (*at != '{')
        return NULL;
    if (*(at = past_space(at + 1)) == '}')
        return at + 1;
    for (;; at = past_space(at + 1)) {
        Cursor key = at + 1;
        if (*at != '"' || (at = past_string(at)) == NULL)
            return NULL;
        size_t size = (size_t)(at - key - 1);
        int field = first;
        while (field < last && (keys[field].size != size || memcmp(keys[field].start, key, size)))
            field++;
        if (*(at = past_space(at)) != ':' || (field < last && found[field].size))
            return NULL;
        Cursor value = past_space(at + 1);
        at = field == ARGS ? past_object(value, FIRST_ARGUMENT, FIELDS, found) : past_value(value);
        if (at == NULL)
            return NULL;
        if (field < last)
            found[field] = (Text){value, field == ARGS ? 1 : (size_t)(at - value)};
        if (*(at = past_space(at)) != ',')
            return *at == '}' ? at + 1 : NULL;
    }
}

/* An event with its three numbers is longer than they are here, and than its outline. */
static Cursor past_event(Cursor at, char **outline, char **times)
{
    Text found[FIELDS] = {{NULL, 0}};
    if ((at = past_object(at, TS, FIRST_ARGUMENT, found)) == NULL)
        return NULL;
    int64_t numbers[NAME] = {0};
    for (int field = TS; field < NAME; field++) {
        Text text = found[field];
        if (text.size == 0 || text.size > 15 || *text.start < '0' || *text.start > '9')
            return NULL;
        for (size_t digit = 0; digit < text.size; digit++)
            numbers[field] = numbers[field] * 10 + (text.start[digit] - '0');
    }
    memcpy(*times, numbers, sizeof(numbers));
    *times += sizeof(numbers);
    for (int field = NAME; field < FIELDS; field++) {
        if (found[field].size)
            memcpy(*outline, found[field].start, found[field].size);
        *outline += found[field].size;
        *(*outline)++ = '\0';
    }
    return at;
}

PyObject *skim_profile(PyObject *Py_UNUSED(module), PyObject *content)
{
    char *start;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(content, &start, &size) < 0)
        return NULL;
    char *room = PyMem_Malloc(2 * (size_t)size);
    if (room == NULL)
        return PyErr_NoMemory();
    char *outline = room, *times = room + size;
    Cursor at = memchr(start, '\\', (size_t)size) ? NULL : past_space(start);
    for (char before = '['; at != NULL && *at == before; before = ',') {
        at = past_event(past_space(at + 1), &outline, &times);
        at = at == NULL ? NULL : past_space(at);
    }
    int whole = at != NULL && outline != room && *at == ']' && past_space(at + 1) == start + size;
    PyObject *result = whole ? Py_BuildValue("y#y#", room, (Py_ssize_t)(outline - room), room + size,
                                             (Py_ssize_t)(times - room - size))
                             : Py_NewRef(Py_None);
    PyMem_Free(room);
    return result;
}
