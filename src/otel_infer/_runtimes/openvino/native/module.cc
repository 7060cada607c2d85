// The collector as a Python module. The GIL keeps its calls apart.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "collector.h"

namespace {

constexpr char kClaim[] = "otel_infer.openvino.claim";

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

PyObject *py_outcome(PyObject *, PyObject *capsule) {
    Claim *claimed = claim_in(capsule);
    if (claimed == nullptr) return nullptr;
    long long ended = claimed->ended;
    return Py_BuildValue("IL", claimed->is_contested ? 2 : claimed->inferences(), ended > 0 ? ended : 0);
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
    {"has_failed", py_has_failed, METH_O, "has_failed(claim): whether its inference threw."},
    {"outcome", py_outcome, METH_O,
     "outcome(claim): how many inferences began (2 for more, or if contested), and when the first ended, or 0."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_collector", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__collector() { return PyModule_Create(&definition); }
