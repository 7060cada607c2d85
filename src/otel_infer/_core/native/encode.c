/* Encodes runs and their jobs, by filling ids and times in between bytes that an exporter prepared. */
#include "core.h"

#include <string.h>

/* Taking the GIL back from a busy thread costs up to 5 ms, so small batches keep it. */
#define MIN_ENTRIES_TO_RELEASE_GIL 4096
/* More than either format adds to the prepared bytes of one entry. */
#define MAX_ADDED_BYTES 160

typedef struct {
    const char *bytes;
    size_t size;
} Text;

typedef struct {
    Text part, common, per_thread;
    uint64_t span_id, parent_id, start, end;
} Span;

typedef char *(*Writer)(char *out, const Span *span);

/* Does what `job_span_id` in _model/ids.py does. */
static inline uint64_t job_span_id(uint64_t run_span_id, int64_t index)
{
    uint64_t id = run_span_id + (uint64_t)(index + 1) * 0x9E3779B97F4A7C15u;
    return id ? id : 1;
}

static inline Text text_of(PyObject *bytes)
{
    return (Text){PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
}

static inline char *put(char *out, Text text)
{
    memcpy(out, text.bytes, text.size);
    return out + text.size;
}

#define PUT_LITERAL(out, literal) put(out, (Text){literal, sizeof(literal) - 1})

static inline char *put_big_endian(char *out, uint64_t number)
{
    for (int at = 0; at < 8; at++)
        out[at] = (char)(number >> (56 - 8 * at));
    return out + 8;
}

static inline char *put_little_endian(char *out, uint64_t number)
{
    for (int at = 0; at < 8; at++)
        out[at] = (char)(number >> 8 * at);
    return out + 8;
}

static inline char *put_hex(char *out, uint64_t number)
{
    for (int at = 0; at < 16; at++)
        out[at] = "0123456789abcdef"[number >> (60 - 4 * at) & 15];
    return out + 16;
}

static inline char *put_microseconds(char *out, uint64_t nanoseconds)
{
    char digits[24];
    int count = 0;
    for (; count < 4 || nanoseconds > 0; nanoseconds /= 10)
        digits[count++] = (char)('0' + nanoseconds % 10);
    while (count > 0) {
        if (count == 3)
            *out++ = '.';
        *out++ = digits[--count];
    }
    return out;
}

static inline char *put_varint(char *out, uint64_t number)
{
    for (; number > 0x7F; number >>= 7)
        *out++ = (char)(number | 0x80);
    *out++ = (char)number;
    return out;
}

static char *write_otlp(char *out, const Span *span)
{
    size_t size = span->common.size + 2 * 10 + 2 * 9 + span->part.size + span->per_thread.size;
    out = put(put_varint(PUT_LITERAL(out, "\x12"), size), span->common);
    out = put_big_endian(PUT_LITERAL(out, "\x12\x08"), span->span_id);
    out = put_big_endian(PUT_LITERAL(out, "\x22\x08"), span->parent_id);
    out = put_little_endian(PUT_LITERAL(out, "\x39"), span->start);
    out = put_little_endian(PUT_LITERAL(out, "\x41"), span->end);
    return put(put(out, span->part), span->per_thread);
}

static char *write_chrome(char *out, const Span *span)
{
    out = put(put(out, span->part), span->common);
    out = put_hex(PUT_LITERAL(out, "\"span_id\":\""), span->span_id);
    out = put_hex(PUT_LITERAL(out, "\",\"parent_span_id\":\""), span->parent_id);
    out = put_microseconds(PUT_LITERAL(out, "\"},\"ts\":"), span->start);
    out = put_microseconds(PUT_LITERAL(out, ",\"dur\":"), span->end - span->start);
    return put(out, span->per_thread);
}

/* Checks everything that writing relies on. Returns the most bytes it can need, or -1. */
static Py_ssize_t checked_size(PyObject *entries, Py_ssize_t first, PyObject *prepared,
                               PyObject *per_thread, PyObject *common)
{
    Py_ssize_t count = PyTuple_GET_SIZE(prepared), size = 0;
    if (first < 0 || count > PyBytes_GET_SIZE(entries) / (Py_ssize_t)sizeof(Entry) - first) {
        PyErr_SetString(PyExc_ValueError, "more prepared parts than entries");
        return -1;
    }
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *part = PyTuple_GET_ITEM(prepared, at);
        if (part == Py_None)
            continue;
        uint32_t thread = entry_at(entries, first + at).thread;
        if (thread >= (size_t)PyTuple_GET_SIZE(per_thread)) {
            PyErr_SetString(PyExc_IndexError, "no such thread");
            return -1;
        }
        PyObject *tail = PyTuple_GET_ITEM(per_thread, thread);
        if (!PyBytes_Check(part) || !PyBytes_Check(tail)) {
            PyErr_SetString(PyExc_TypeError, "prepared parts must be bytes");
            return -1;
        }
        size += PyBytes_GET_SIZE(part) + PyBytes_GET_SIZE(tail) + PyBytes_GET_SIZE(common)
                + MAX_ADDED_BYTES;
    }
    return size;
}

static inline PyObject *encode(PyObject *args, Writer write)
{
    /* Bytes and tuples cannot change, so they can be read without the GIL. */
    PyObject *entries, *prepared, *per_thread, *common;
    Py_ssize_t first;
    unsigned long long run_span_id, offset_ns;
    if (!PyArg_ParseTuple(args, "SnO!O!SKK", &entries, &first, &PyTuple_Type, &prepared,
                          &PyTuple_Type, &per_thread, &common, &run_span_id, &offset_ns))
        return NULL;
    Py_ssize_t size = checked_size(entries, first, prepared, per_thread, common);
    PyObject *encoded = size < 0 ? NULL : PyBytes_FromStringAndSize(NULL, size);
    if (encoded == NULL || size == 0)
        return encoded;

    Py_ssize_t count = PyTuple_GET_SIZE(prepared);
    char *out = PyBytes_AS_STRING(encoded);
    PyThreadState *released = count >= MIN_ENTRIES_TO_RELEASE_GIL ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *part = PyTuple_GET_ITEM(prepared, at);
        if (part == Py_None)
            continue;
        Entry entry = entry_at(entries, first + at);
        Span span = {
            .part = text_of(part),
            .common = text_of(common),
            .per_thread = text_of(PyTuple_GET_ITEM(per_thread, entry.thread)),
            .span_id = job_span_id(run_span_id, first + at),
            .parent_id = job_span_id(run_span_id, entry.parent),
            .start = (uint64_t)entry.start + offset_ns,
            .end = (uint64_t)entry.end + offset_ns,
        };
        out = write(out, &span);
    }
    if (released != NULL)
        PyEval_RestoreThread(released);
    return _PyBytes_Resize(&encoded, out - PyBytes_AS_STRING(encoded)) < 0 ? NULL : encoded;
}

PyObject *encode_otlp(PyObject *Py_UNUSED(module), PyObject *args)
{
    return encode(args, write_otlp);
}

PyObject *encode_chrome(PyObject *Py_UNUSED(module), PyObject *args)
{
    return encode(args, write_chrome);
}

#define FIGURES 5 /* in a `GroupedRun` */
#define MAX_KEY_BYTES 64
#define REMOTENESS_KNOWN 0x100
#define REMOTE 0x200

/* Writes an attribute whose value is a count, unless its encoded key is empty or the count is None. */
static char *put_figure(char *out, Text key, PyObject *figure)
{
    if (!key.size || key.size > MAX_KEY_BYTES || figure == Py_None)
        return out;
    char *pair = out + 2, *value = PUT_LITERAL(put(pair, key), "\x12?\x18");
    char *end = put_varint(value, PyLong_AsUnsignedLongLongMask(figure));
    out[0] = '\x4A', out[1] = (char)(end - pair), value[-2] = (char)(end - value + 1);
    return end;
}

/* Does what `_ids_and_times` in _exporters/otlp/encoder.py does, for a `GroupedRun`, and adds the rest. */
PyObject *encode_run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    PyObject *trace_id, *parent, *figures[FIGURES], *fields, *keys[FIGURES], *unused;
    unsigned long long span_id, flags, start, end, offset;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected a run and its fields");
    if (!PyArg_Parse(arguments[0], "(O!KKOKKK(OOOOO)OO)", &PyLong_Type, &trace_id, &span_id, &flags, &parent, &start, &end,
                     &offset, figures, figures + 1, figures + 2, figures + 3, figures + 4, &unused, &unused)
        || !PyArg_Parse(arguments[1], "(S(SSSSS))", &fields, keys, keys + 1, keys + 2, keys + 3, keys + 4))
        return NULL;
    char own[128 + FIGURES * (MAX_KEY_BYTES + 16)], header[16];
    PyObject *shift = PyLong_FromLong(64), *high = shift ? PyNumber_Rshift(trace_id, shift) : NULL;
    char *out = put_big_endian(PUT_LITERAL(own, "\x0a\x10"), high ? PyLong_AsUnsignedLongLongMask(high) : 0);
    Py_XDECREF(shift);
    Py_XDECREF(high);
    out = put_big_endian(out, PyLong_AsUnsignedLongLongMask(trace_id));
    out = put_big_endian(PUT_LITERAL(out, "\x12\x08"), span_id);
    out = put_little_endian(PUT_LITERAL(out, "\x39"), start + offset);
    out = put_little_endian(PUT_LITERAL(out, "\x41"), end + offset);
    flags = (flags & 0xFF) | REMOTENESS_KNOWN;
    if (PyTuple_Check(parent) && PyTuple_GET_SIZE(parent) == SPAN_CONTEXT_FIELDS) {
        out = put_big_endian(PUT_LITERAL(out, "\x22\x08"), PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(parent, SPAN_ID)));
        flags |= PyTuple_GET_ITEM(parent, IS_REMOTE) == Py_True ? REMOTE : 0;
    }
    out = put_little_endian(PUT_LITERAL(out, "\x85\x01"), flags) - 4; /* It has 32 bits. */
    Text before = {own, (size_t)(out - own)}, shared = text_of(fields);
    for (int at = 0; at < FIGURES; at++)
        out = put_figure(out, text_of(keys[at]), figures[at]);
    Text after = {own + before.size, (size_t)(out - own) - before.size};
    size_t size = before.size + shared.size + after.size;
    Text head = {header, (size_t)(put_varint(PUT_LITERAL(header, "\x12"), size) - header)};
    PyObject *span = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(head.size + size));
    if (span != NULL)
        put(put(put(put(PyBytes_AS_STRING(span), head), before), shared), after);
    return span;
}
