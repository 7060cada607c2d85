// The collector as a Python module. The GIL keeps its calls apart.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "collector.h"
#include "exceptions.h"

namespace {

constexpr char kClaim[] = "otel_infer.openvino.claim";
PyObject *slots_name, *handle_name, *infer_name;

template <typename Items, typename Convert> PyObject *list_of(const Items &items, Convert convert) {
    PyObject *list = PyList_New(0);
    for (auto item = items.begin(); list != nullptr && item != items.end(); ++item) {
        PyObject *converted = convert(*item);
        if (converted == nullptr || PyList_Append(list, converted) < 0) Py_CLEAR(list);
        Py_XDECREF(converted);
    }
    return list;
}

PyObject *bytes_of(const std::string &text) {
    return PyBytes_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size()));
}

PyObject *py_attach(PyObject *, PyObject *args) {
    const char *plugin;
    unsigned long long table;
    if (!PyArg_ParseTuple(args, "yK", &plugin, &table)) return nullptr;
    const char *problem = otel_infer_connect(table) ? attach(plugin) : "the C core is of another version";
    if (problem != nullptr) return PyErr_Format(PyExc_RuntimeError, "%s", problem);
    Py_RETURN_NONE;
}

PyObject *py_capture_requests(PyObject *, PyObject *function) {
    RequestCapture capture;
    PyObject *result = PyObject_CallNoArgs(function);
    if (result == nullptr) return nullptr;
    return Py_BuildValue("NN", result, list_of(capture.handles, PyLong_FromUnsignedLongLong));
}

PyObject *py_capture_texts(PyObject *, PyObject *function) {
    TextCapture capture;
    PyObject *result = PyObject_CallNoArgs(function);
    if (result == nullptr) return nullptr;
    Texts texts;
    try {
        texts = capture.texts();
    } catch (const std::bad_alloc &) {  // The model matters more than its nodes' names.
    }
    return Py_BuildValue("NN", result, list_of(texts, bytes_of));
}

PyObject *py_key(PyObject *, PyObject *args) {
    const char *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "y#", &text, &length)) return nullptr;
    return PyLong_FromUnsignedLong(key_of(std::string_view(text, static_cast<size_t>(length))));
}

PyObject *py_types(PyObject *, PyObject *) try {
    return list_of(node_types(), bytes_of);
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

Claim *claim_in(PyObject *capsule) { return static_cast<Claim *>(PyCapsule_GetPointer(capsule, kClaim)); }

PyObject *py_claim(PyObject *, PyObject *args) {
    unsigned long long request, buffer;
    if (!PyArg_ParseTuple(args, "KK", &request, &buffer)) return nullptr;
    if (request == 0) return PyErr_Format(PyExc_ValueError, "0 is no request's handle");
    Claim *claimed = claim(request, buffer);
    if (claimed == nullptr) Py_RETURN_NONE;
    PyObject *capsule = PyCapsule_New(claimed, kClaim, [](PyObject *freed) { release(claim_in(freed)); });
    if (capsule == nullptr) release(claimed);
    return capsule;
}

PyObject *outcome_of(const Claim *claimed) {
    long long ended = claimed->ended;
    return Py_BuildValue("IL", claimed->is_contested ? 2 : claimed->inferences(), ended > 0 ? ended : 0);
}

PyObject *py_outcome(PyObject *, PyObject *capsule) {
    Claim *claimed = claim_in(capsule);
    return claimed == nullptr ? nullptr : outcome_of(claimed);
}

// Reads `request._otel_infer_slots[0].handle`, or sets an error.
Handle handle_of(PyObject *request) {
    PyObject *slots = PyObject_GetAttr(request, slots_name), *slot = slots ? PyList_GetItem(slots, 0) : nullptr;
    PyObject *number = slot ? PyObject_GetAttr(slot, handle_name) : nullptr;
    Handle handle = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(slots);
    Py_XDECREF(number);
    return handle;
}

PyObject *py_record(PyObject *, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    if (count < 4) return PyErr_Format(PyExc_TypeError, "expected a class, a function, a buffer and a request");
    otel_infer_buffer buffer = PyLong_AsUnsignedLongLong(arguments[2]);
    Handle request = PyErr_Occurred() ? 0 : handle_of(arguments[3]);
    // At each call, since the class may be patched later.
    PyObject *infer = PyErr_Occurred() ? nullptr : PyObject_GetAttr(arguments[0], infer_name);
    if (infer == nullptr) return nullptr;
    Claim *claimed = claim(request, buffer);  // even with no buffer, lest another call take it
    PyObject *result = PyObject_Vectorcall(infer, arguments + 3, count - 3, keywords);
    Py_DECREF(infer);
    if (result != nullptr && claimed != nullptr && !claimed->is_contested && claimed->inferences() == 1 && claimed->ended > 0)
        return release(claimed), result;
    PyObject *error = result == nullptr ? caught() : nullptr;
    PyObject *outcome = claimed == nullptr ? Py_NewRef(Py_None) : outcome_of(claimed);
    if (claimed != nullptr) release(claimed);
    PyObject *done = PyObject_CallFunction(arguments[1], "NO", outcome, error == nullptr ? Py_None : error);
    if (done == nullptr) Py_CLEAR(result);
    Py_XDECREF(done);
    return error == nullptr ? result : raise_again(error);
}

PyObject *py_has_failed(PyObject *, PyObject *capsule) {
    Claim *claimed = claim_in(capsule);
    return claimed == nullptr ? nullptr : PyBool_FromLong(uint64_t(claimed->failed) == claimed->begun >> 8);
}

PyMethodDef functions[] = {
    {"attach", py_attach, METH_VARARGS, "attach(plugin, table): load the CPU plugin as our client, for good."},
    {"capture_requests", py_capture_requests, METH_O,
     "capture_requests(function): call it, and return its result and the handles of the requests that it made."},
    {"capture_texts", py_capture_texts, METH_O,
     "capture_texts(function): call it, and return its result and the texts that got handles meanwhile."},
    {"key", py_key, METH_VARARGS, "key(text): what a name or a type adds to a job's id."},
    {"types", py_types, METH_NOARGS, "The text of each type of node so far."},
    {"claim", py_claim, METH_VARARGS,
     "claim(request, buffer): record its next inference, until the result is freed. None if there is no room."},
    {"record", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(py_record)), METH_FASTCALL | METH_KEYWORDS,
     "record(cls, on_doubt, buffer, request, ...): call the class's `infer` under a claim.\n"
     "Unless that saw just its inference, `on_doubt` gets the outcome, or None for no room, and any exception."},
    {"has_failed", py_has_failed, METH_O, "has_failed(claim): whether its inference threw."},
    {"outcome", py_outcome, METH_O,
     "outcome(claim): how many inferences began (2 for more, or if contested), and when the first ended, or 0."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_collector", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__collector() {
    bool has_names = (slots_name = PyUnicode_InternFromString("_otel_infer_slots")) &&
                     (handle_name = PyUnicode_InternFromString("handle")) &&
                     (infer_name = PyUnicode_InternFromString("infer"));
    return has_names ? PyModule_Create(&definition) : nullptr;
}
