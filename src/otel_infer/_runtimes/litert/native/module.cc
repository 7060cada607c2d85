// A probe as a Python object, which an Interpreter takes as a delegate.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "probe.h"

using namespace litert;

namespace {

struct ProbeObject {
    PyObject_HEAD
    Probe *probe;
    PyObject *owner; // a weak reference to what owns the graphs
    bool was_applied, missed_nodes;
};

// It keeps `recording.probe` alive, even if greenlets end their runs out of order.
thread_local PyObject *recording_object;

PyObject *create(PyTypeObject *type, PyObject *, PyObject *)
{
    auto *self = reinterpret_cast<ProbeObject *>(type->tp_alloc(type, 0));
    if (self && !(self->probe = new (std::nothrow) Probe)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return reinterpret_cast<PyObject *>(self);
}

void destroy(ProbeObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    delete self->probe;
    Py_XDECREF(self->owner);
    type->tp_free(self);
    Py_DECREF(type);
}

bool graphs_are_alive(ProbeObject *self)
{
    PyObject *owner = self->owner ? PyObject_CallNoArgs(self->owner) : nullptr;
    bool alive = owner && owner != Py_None;
    Py_XDECREF(owner);
    return alive;
}

PyObject *delegate_pointer(ProbeObject *self, PyObject *)
{
    if (std::exchange(self->was_applied, true)) // Two interpreters' graphs cannot be told apart.
        self->probe->is_reliable = false;
    return PyLong_FromVoidPtr(&self->probe->delegate);
}

PyObject *set_owner(ProbeObject *self, PyObject *owner)
{
    Py_XSETREF(self->owner, PyWeakref_NewRef(owner, nullptr));
    return self->owner ? Py_NewRef(Py_None) : nullptr;
}

PyObject *missed_nodes(ProbeObject *self, PyObject *)
{
    return PyBool_FromLong(self->missed_nodes);
}

PyObject *record(ProbeObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "record takes a buffer, a function and its arguments");
    otel_infer_buffer buffer = PyLong_AsUnsignedLongLong(args[0]);
    if (PyErr_Occurred())
        return nullptr;
    // At each run, because LiteRT tells nobody when a delegate has added nodes.
    self->missed_nodes = buffer && !(graphs_are_alive(self) && wrap_kernels(*self->probe));
    Recording inner{self->probe, self->missed_nodes ? 0 : buffer, OTEL_INFER_OUTERMOST};
    Recording outer = std::exchange(recording, inner);
    PyObject *outer_object = std::exchange(recording_object, Py_NewRef(self));
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, size_t(count - 2), keywords);
    recording = outer;
    Py_XDECREF(std::exchange(recording_object, outer_object));
    return result;
}

// One node of a graph, as LiteRT has it now.
struct NodeRef {
    Graph *graph;
    int index;
    Node *node;
    Registration *registration;

    bool load(int node_index)
    {
        index = node_index;
        if (graph->get_node(graph->context, index, &node, &registration) == OK)
            return true;
        PyErr_Format(PyExc_LookupError, "there is no node %d", index);
        return false;
    }

    // Returns a hash of its shapes, or SHAPES_VARIED unless they were the same each time that it ran.
    uint64_t shapes() const
    {
        uint64_t now = hash_of_shapes(graph->context, *node);
        SeenShapes seen = graph->seen_shapes[size_t(index)];
        return !seen.run || seen.shapes == now ? now : SHAPES_VARIED;
    }
};

// Finds the node that a job's id names, or sets an error.
bool find(ProbeObject *self, PyObject *job, NodeRef &ref)
{
    unsigned long id = PyLong_AsUnsignedLong(job);
    if (PyErr_Occurred())
        return false;
    auto &graphs = self->probe->graphs;
    auto graph = std::partition_point(graphs.begin(), graphs.end(), [id](const Graph &candidate) {
        return candidate.first_id + candidate.seen_shapes.size() <= id;
    });
    if (graph == graphs.end() || id < graph->first_id || !graphs_are_alive(self)) {
        PyErr_Format(PyExc_LookupError, "there is no job %lu", id);
        return false;
    }
    ref.graph = &*graph;
    return ref.load(int(id - graph->first_id));
}

// A list of what `convert` returns for each item.
template <class Item, class Convert> PyObject *list_of(const Item *begin, const Item *end, Convert convert)
{
    PyObject *list = PyList_New(end - begin);
    for (Py_ssize_t at = 0; list && at < end - begin; at++) {
        if (PyObject *item = convert(begin[at]))
            PyList_SET_ITEM(list, at, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *keys(ProbeObject *self, PyObject *iterable)
{
    PyObject *ids = PySequence_Tuple(iterable);
    if (!ids)
        return nullptr;
    PyObject **items = PySequence_Fast_ITEMS(ids);
    PyObject *result = list_of(items, items + PyTuple_GET_SIZE(ids), [self](PyObject *id) -> PyObject * {
        NodeRef ref;
        if (!find(self, id, ref))
            return nullptr;
        uint64_t key = hash_combine(hash_combine(1, ref.graph->first_id + uint64_t(ref.index)), ref.shapes());
        if (ref.node->delegate) // Its index can go to another partition after a resize.
            for (int replaced : *ref.node->partition->replaced_nodes)
                key = hash_combine(key, uint64_t(replaced));
        return PyLong_FromUnsignedLongLong(key);
    });
    Py_DECREF(ids);
    return result;
}

PyObject *decode(const char *bytes)
{
    return PyUnicode_DecodeUTF8(bytes ? bytes : "", bytes ? Py_ssize_t(strlen(bytes)) : 0, "replace");
}

PyObject *int_list(const Ints *ints)
{
    return ints ? list_of(ints->begin(), ints->end(), PyLong_FromLong) : PyList_New(0);
}

PyObject *describe_tensors(const Graph &graph, const Ints *indexes)
{
    return list_of(indexes->begin(), indexes->end(), [&graph](int index) {
        const Tensor *tensor = tensor_at(graph.context, index);
        if (!tensor)
            return Py_NewRef(Py_None);
        bool has_file_shape = size_t(index) < graph.shapes_in_file.size()
                              && graph.shapes_in_file[size_t(index)] == hash_of_shape(*tensor);
        return Py_BuildValue("iNKNNNNN", index, decode(tensor->name), (unsigned long long)tensor->bytes,
                             int_list(tensor->shape), int_list(tensor->shape_signature),
                             PyBool_FromLong(tensor->quantization.type),
                             PyBool_FromLong(tensor->allocation_type == IN_MODEL_FILE),
                             PyBool_FromLong(has_file_shape));
    });
}

PyObject *describe_node(const NodeRef &ref)
{
    return Py_BuildValue("iiNNN", ref.index, ref.registration->builtin_code,
                         decode(ref.registration->custom_name), describe_tensors(*ref.graph, ref.node->inputs),
                         describe_tensors(*ref.graph, ref.node->outputs));
}

PyObject *describe(ProbeObject *self, PyObject *id)
{
    NodeRef ref;
    if (!find(self, id, ref))
        return nullptr;
    static const Ints none{0};
    const Delegate *delegate = ref.node->delegate;
    const Ints *replaced = delegate ? ref.node->partition->replaced_nodes : &none;
    int64_t flags = delegate ? delegate->flags : 0;
    PyObject *parts = list_of(replaced->begin(), replaced->end(), [part = ref](int index) mutable {
        return part.load(index) ? describe_node(part) : nullptr;
    });
    if (!parts)
        return nullptr;
    bool propagated = !(flags & ALLOWS_DYNAMIC_TENSORS) || flags & NEEDS_PROPAGATED_SHAPES;
    return Py_BuildValue("nNNNN", Py_ssize_t(ref.graph - self->probe->graphs.data()), describe_node(ref), parts,
                         PyBool_FromLong(ref.shapes() != SHAPES_VARIED), PyBool_FromLong(propagated));
}

PyObject *connect(PyObject *, PyObject *address)
{
    void *table = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? nullptr : PyBool_FromLong(otel_infer_connect(uintptr_t(table)));
}

template <class Function> PyCFunction method(Function function)
{
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef probe_methods[] = {
    {"_get_native_delegate_pointer", method(delegate_pointer), METH_NOARGS, "What an Interpreter asks of a delegate."},
    {"set_owner", method(set_owner), METH_O, "Name the graphs' owner. They are read only while that lives."},
    {"record", method(record), METH_FASTCALL | METH_KEYWORDS,
     "record(buffer, function, *arguments): call it, and write the nodes that it runs to the buffer."},
    {"missed_nodes", method(missed_nodes), METH_NOARGS, "Whether the latest `record` could not time them all."},
    {"keys", method(keys), METH_O, "For each job's id, a number that changes when its description does."},
    {"describe", method(describe), METH_O, "The fields of `_JobDescription` in jobs.py, for a job's id."},
    {},
};

PyType_Slot probe_slots[] = {
    {Py_tp_new, reinterpret_cast<void *>(create)},
    {Py_tp_dealloc, reinterpret_cast<void *>(destroy)},
    {Py_tp_methods, probe_methods},
    {},
};

PyType_Spec probe_spec = {
    "otel_infer._runtimes.litert._delegate.Probe", sizeof(ProbeObject), 0, Py_TPFLAGS_DEFAULT, probe_slots,
};

PyMethodDef functions[] = {
    {"connect", connect, METH_O, "Takes the address of otel_infer.h's table."},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_delegate", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr,
};

} // namespace

PyMODINIT_FUNC PyInit__delegate()
{
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&probe_spec) : nullptr;
    if (!type || PyModule_AddObjectRef(module, "Probe", type) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
