// The observer hook as a Python module. The GIL keeps its calls apart.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hook.h"
#include "layout.h"

namespace {

constexpr char kGraphs[] = "otel_infer.onert.graphs";

std::shared_ptr<GraphList> *graphs_in(PyObject *capsule) {
    return static_cast<std::shared_ptr<GraphList> *>(PyCapsule_GetPointer(capsule, kGraphs));
}

// pybind11's object starts with the address of the binding's own, and that with the nnfw_session.
const char *session_in(PyObject *binding) {
    auto *wrapper = *reinterpret_cast<const char *const **>(binding + 1);
    return wrapper == nullptr ? nullptr : *wrapper;
}

PyObject *py_install(PyObject *, PyObject *table) {
    if (!otel_infer_connect(reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(table))))
        return PyErr_Format(PyExc_RuntimeError, "the hook was built for another C core");
    install();
    Py_RETURN_NONE;
}

PyObject *py_new_graphs(PyObject *, PyObject *) {
    auto *graphs = new std::shared_ptr<GraphList>(std::make_shared<GraphList>());
    PyObject *capsule = PyCapsule_New(graphs, kGraphs, [](PyObject *freed) { delete graphs_in(freed); });
    if (capsule == nullptr) delete graphs;
    return capsule;
}

PyObject *py_model_path(PyObject *, PyObject *binding) {
    const char *session = session_in(binding);
    if (session == nullptr) return PyUnicode_FromString("");
    const auto &path = *reinterpret_cast<const std::string *>(session + layout::kPathInSession);
    return PyUnicode_DecodeFSDefaultAndSize(path.data(), path.size());
}

PyObject *py_call(PyObject *, PyObject *args) {
    PyObject *capsule, *binding, *function, *call_args, *call_kwargs;
    unsigned long long buffer;
    if (!PyArg_ParseTuple(args, "OOKOO!O!", &capsule, &binding, &buffer, &function, &PyTuple_Type, &call_args,
                          &PyDict_Type, &call_kwargs))
        return nullptr;
    auto *graphs = graphs_in(capsule);
    if (graphs == nullptr) return nullptr;
    (*graphs)->resized = (*graphs)->incomplete = false;
    (*graphs)->ended_ns = 0;
    Claim claim{session_in(binding), *graphs, buffer};
    swap_claim(claim);
    PyObject *result = PyObject_Call(function, call_args, call_kwargs);
    swap_claim(claim);
    return result;
}

PyObject *py_latest_run(PyObject *, PyObject *capsule) {
    auto *graphs = graphs_in(capsule);
    if (graphs == nullptr) return nullptr;
    return Py_BuildValue("ii", int{(*graphs)->resized}, int{(*graphs)->incomplete});
}

PyObject *py_ended_ns(PyObject *, PyObject *capsule) {
    auto *graphs = graphs_in(capsule);
    return graphs == nullptr ? nullptr : PyLong_FromLongLong((*graphs)->ended_ns);
}

std::string text_of(const std::vector<Shape> &shapes) {
    std::string text;
    for (const Shape &shape : shapes) {
        text += text.empty() ? "[" : ", [";
        for (size_t axis = 0; axis < shape.size(); axis++) text += (axis ? "," : "") + std::to_string(shape[axis]);
        text += "]";
    }
    return text;
}

PyObject *py_describe(PyObject *, PyObject *args) {
    PyObject *capsule;
    unsigned int id;
    if (!PyArg_ParseTuple(args, "OI", &capsule, &id)) return nullptr;
    auto *graphs = graphs_in(capsule);
    if (graphs == nullptr) return nullptr;
    for (const Graph *graph = (*graphs)->newest(); graph != nullptr; graph = graph->older) {
        unsigned int subgraph = graph->subgraph, index = id - graph->first_id - 1;
        if (id == graph->first_id) return Py_BuildValue("IO", subgraph, Py_None);
        if (index >= graph->nodes.size() || !graph->nodes[index].has_backend) continue;
        const Node &node = graph->nodes[index];
        return Py_BuildValue("I(IssLiss)", subgraph, index, node.type.c_str(), node.backend.c_str(),
                             node.is_static ? static_cast<long long>(node.size) : -1LL, int{node.quantized},
                             text_of(node.inputs).c_str(), text_of(node.outputs).c_str());
    }
    return PyErr_Format(PyExc_LookupError, "no job has the id %u", id);
}

template <PyCFunction function> PyObject *guarded(PyObject *module, PyObject *args) try {
    return function(module, args);
} catch (const std::exception &error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

PyMethodDef functions[] = {
    {"install", guarded<py_install>, METH_O, "install(table): put the hook in place, for good."},
    {"new_graphs", guarded<py_new_graphs>, METH_NOARGS, "Where one session's jobs get their ids."},
    {"model_path", py_model_path, METH_O, "model_path(binding): the file that it was loaded from."},
    {"call", py_call, METH_VARARGS,
     "call(graphs, binding, buffer, function, given, keywords): call the function, and record any\n"
     "run of that session that it makes or starts."},
    {"latest_run", py_latest_run, METH_O,
     "latest_run(graphs): whether an input was resized, and whether any job went unobserved."},
    {"ended_ns", py_ended_ns, METH_O, "ended_ns(graphs): when its asynchronous run ended, or 0."},
    {"describe", guarded<py_describe>, METH_VARARGS,
     "describe(graphs, id): the number of its subgraph, then None for the subgraph itself,\n"
     "or its index, type, backend, size (or -1), quantization, and input and output shapes."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_observer_hook", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__observer_hook() { return PyModule_Create(&definition); }
