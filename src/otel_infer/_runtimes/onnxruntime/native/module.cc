// The step hook as a Python module. The GIL keeps its calls apart.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hook.h"

namespace {

constexpr char kGraphs[] = "otel_infer.graphs", kClaim[] = "otel_infer.claim";

std::shared_ptr<Graphs> *graphs_in(PyObject *capsule) {
    return static_cast<std::shared_ptr<Graphs> *>(PyCapsule_GetPointer(capsule, kGraphs));
}

PyObject *py_install(PyObject *, PyObject *args) {
    unsigned long long table, kernels_offset, get_name, get_type;
    if (!PyArg_ParseTuple(args, "KKKK", &table, &kernels_offset, &get_name, &get_type)) return nullptr;
    Layout layout{kernels_offset, reinterpret_cast<GetText>(get_name), reinterpret_cast<GetText>(get_type)};
    if (const char *problem = install(table, layout)) return PyErr_Format(PyExc_RuntimeError, "%s", problem);
    Py_RETURN_NONE;
}

PyObject *py_new_graphs(PyObject *, PyObject *) {
    auto *graphs = new std::shared_ptr<Graphs>(std::make_shared<Graphs>());
    PyObject *capsule = PyCapsule_New(graphs, kGraphs, [](PyObject *freed) { delete graphs_in(freed); });
    if (capsule == nullptr) delete graphs;
    return capsule;
}

PyObject *py_claim(PyObject *, PyObject *args) {
    PyObject *capsule;
    unsigned long long buffer, terminate;
    int blocking;
    if (!PyArg_ParseTuple(args, "OKKp", &capsule, &buffer, &terminate, &blocking)) return nullptr;
    auto *graphs = graphs_in(capsule);
    if (graphs == nullptr) return nullptr;
    Claim *made = claim(reinterpret_cast<const bool *>(terminate), blocking, buffer, *graphs);
    if (made == nullptr) return PyErr_Format(PyExc_MemoryError, "too many runs are being recorded at once");
    capsule = PyCapsule_New(made, kClaim, [](PyObject *freed) {
        release(static_cast<Claim *>(PyCapsule_GetPointer(freed, kClaim)));
    });
    if (capsule == nullptr) release(made);
    return capsule;
}

PyObject *py_node(PyObject *, PyObject *args) {
    PyObject *capsule;
    unsigned int id;
    if (!PyArg_ParseTuple(args, "OI", &capsule, &id)) return nullptr;
    auto *graphs = graphs_in(capsule);
    if (graphs == nullptr) return nullptr;
    for (const Graph *graph = (*graphs)->newest(); graph != nullptr; graph = graph->older) {
        if (unsigned int index = id - graph->first_id; index < graph->nodes.size()) {
            const Node &node = graph->nodes[index];
            return Py_BuildValue("yyI", node.name.c_str(), node.type.c_str(), index);
        }
    }
    return PyErr_Format(PyExc_LookupError, "no node has the id %u", id);
}

// C++ reports a lack of memory by an exception, which must not reach the interpreter.
template <PyCFunction function> PyObject *guarded(PyObject *module, PyObject *args) try {
    return function(module, args);
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

PyMethodDef functions[] = {
    {"install", guarded<py_install>, METH_VARARGS,
     "install(table, kernels_offset, get_name, get_type): put the hook in place, for good."},
    {"new_graphs", guarded<py_new_graphs>, METH_NOARGS, "Where one session's nodes get their ids."},
    {"claim", guarded<py_claim>, METH_VARARGS,
     "claim(graphs, buffer, terminate, blocking): record a run until the result is freed."},
    {"node", py_node, METH_VARARGS, "node(graphs, id): its name, its type, and its index in its graph."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_step_hook", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__step_hook() { return PyModule_Create(&definition); }
