// The node hook as a Python module. The GIL keeps its calls apart.
#include "timer.h"

#include <dlfcn.h>

#include <cstring>

namespace {

constexpr char kTimer[] = "otel_infer.llama_cpp.timer";

NodeTimer *timer_in(PyObject *capsule) { return static_cast<NodeTimer *>(PyCapsule_GetPointer(capsule, kTimer)); }

PyObject *py_install(PyObject *, PyObject *args) {
    unsigned long long table, handle;
    if (!PyArg_ParseTuple(args, "KK(nnppi)", &table, &handle, &layout.eval_callback, &layout.abort_callback,
                          &layout.views_are_run, &layout.fuses_norms, &layout.compute_flag))
        return nullptr;
    if (!otel_infer_connect(table)) return PyErr_Format(PyExc_RuntimeError, "the hook was built for another C core");
#define FIND(member, symbol, type)                                                                                \
    library.member = reinterpret_cast<decltype(library.member)>(dlsym(reinterpret_cast<void *>(handle), symbol)); \
    if (library.member == nullptr) return PyErr_Format(PyExc_RuntimeError, "its library lacks %s", symbol);
    GGML_FUNCTIONS(FIND)
    Py_RETURN_NONE;
}

PyObject *py_new_timer(PyObject *, PyObject *) {
    auto *timer = new NodeTimer;
    PyObject *capsule = PyCapsule_New(timer, kTimer, [](PyObject *freed) { delete timer_in(freed); });
    if (capsule == nullptr) delete timer;
    return capsule;
}

PyObject *py_call(PyObject *, PyObject *args) {
    PyObject *capsule, *on_lost, *function, *call_args, *call_kwargs;
    unsigned long long context, buffer;
    int with_shapes;
    if (!PyArg_ParseTuple(args, "OKKpOOO!O!", &capsule, &context, &buffer, &with_shapes, &on_lost, &function,
                          &PyTuple_Type, &call_args, &PyDict_Type, &call_kwargs))
        return nullptr;
    NodeTimer *timer = timer_in(capsule);
    if (timer == nullptr) return nullptr;
    if (timer->is_attached()) return PyObject_Call(function, call_args, call_kwargs);
    timer->attach(reinterpret_cast<void *>(context), buffer, with_shapes);
    PyObject *result = PyObject_Call(function, call_args, call_kwargs);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    timer->detach();
    if (!timer->problem.empty()) {
        PyObject *answer = PyObject_CallFunction(on_lost, "s", timer->problem.c_str());
        if (answer == nullptr && result != nullptr) return Py_DECREF(result), nullptr;  // a signal's
        Py_XDECREF(answer);
    }
    PyErr_Restore(type, error, traceback);
    return result;
}

PyObject *py_detach(PyObject *, PyObject *capsule) {
    NodeTimer *timer = timer_in(capsule);
    if (timer == nullptr) return nullptr;
    timer->detach();
    Py_RETURN_NONE;
}

PyObject *py_read_note(PyObject *, PyObject *bytes) {
    Note note;
    char *data;
    Py_ssize_t size, header = offsetof(Note, tensors);
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return nullptr;
    if (size < header || size > Py_ssize_t{sizeof note}) return PyErr_Format(PyExc_ValueError, "that is no note");
    std::memcpy(&note, data, size);
    PyObject *tensors = PyTuple_New((size - header) / sizeof(Note::Tensor));
    for (Py_ssize_t index = 0; tensors != nullptr && index < PyTuple_GET_SIZE(tensors); index++) {
        auto [type, n] = note.tensors[index];
        unsigned long long elements = 1ULL * n[0] * n[1] * n[2] * n[3];
        unsigned long long length = elements * library.type_size(type) / library.block_size(type);
        PyObject *tensor = Py_BuildValue("s(IIII)Ki", library.type_name(type), n[3], n[2], n[1], n[0], length,
                                         int{library.is_quantized(type)});
        if (tensor == nullptr) return Py_DECREF(tensors), nullptr;
        PyTuple_SET_ITEM(tensors, index, tensor);
    }
    return Py_BuildValue("IN", note.is_fused, tensors);
}

template <PyCFunction function> PyObject *guarded(PyObject *module, PyObject *args) try {
    return function(module, args);
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

PyMethodDef functions[] = {
    {"install", py_install, METH_VARARGS, "install(table, library, layout): find llama.cpp's functions."},
    {"new_timer", guarded<py_new_timer>, METH_NOARGS, "What times the nodes of one context."},
    {"call", guarded<py_call>, METH_VARARGS,
     "call(timer, context, buffer, with_shapes, on_lost, function, given, keywords): call the function, and\n"
     "record the nodes that the context runs. `on_lost` is told why, if they cannot be used."},
    {"detach", guarded<py_detach>, METH_O, "detach(timer): let go of a context that is about to be freed."},
    {"read_note", py_read_note, METH_O,
     "read_note(note): whether a MUL was fused with the node, and then the type, shape, size and\n"
     "quantization of its output and of each input."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_node_hook", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__node_hook() { return PyModule_Create(&definition); }
