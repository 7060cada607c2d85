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

PyObject *pointer(ProbeObject *self, PyObject *)
{
    if (std::exchange(self->was_applied, true)) // Two interpreters' graphs cannot be told apart.
        self->probe->is_reliable = false;
    return PyLong_FromVoidPtr(&self->probe->delegate);
}

PyObject *belong_to(ProbeObject *self, PyObject *owner)
{
    Py_XSETREF(self->owner, PyWeakref_NewRef(owner, nullptr));
    return self->owner ? Py_NewRef(Py_None) : nullptr;
}

PyObject *missed_nodes(ProbeObject *self, PyObject *)
{
    return PyBool_FromLong(self->missed_nodes);
}

PyObject *record(ProbeObject *self, PyObject *const *given, Py_ssize_t count, PyObject *keywords)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "record takes a buffer, a function and its arguments");
    otel_infer_buffer buffer = PyLong_AsUnsignedLongLong(given[0]);
    if (PyErr_Occurred())
        return nullptr;
    // At each run, because LiteRT tells nobody when a delegate has added nodes.
    self->missed_nodes = buffer && !(graphs_are_alive(self) && wrap_kernels(*self->probe));
    Recording own{self->probe, self->missed_nodes ? 0 : buffer, OTEL_INFER_OUTERMOST};
    Recording outer = std::exchange(recording, own);
    PyObject *outer_object = std::exchange(recording_object, Py_NewRef(self));
    PyObject *result = PyObject_Vectorcall(given[1], given + 2, size_t(count - 2), keywords);
    recording = outer;
    Py_XDECREF(std::exchange(recording_object, outer_object));
    return result;
}

struct Found {
    Graph *graph;
    int index;
    Node *node;
    Registration *registration;

    bool at(int node_index)
    {
        index = node_index;
        if (graph->get_node(graph->context, index, &node, &registration) == OK)
            return true;
        PyErr_Format(PyExc_LookupError, "there is no node %d", index);
        return false;
    }

    // SHAPES_VARIED unless its tensors are now as they were each time that it ran.
    uint64_t shapes() const
    {
        uint64_t now = hash_of_shapes(graph->context, *node);
        Sighting seen = graph->sightings[size_t(index)];
        return !seen.run || seen.shapes == now ? now : SHAPES_VARIED;
    }
};

bool find(ProbeObject *self, PyObject *job, Found &found)
{
    unsigned long id = PyLong_AsUnsignedLong(job);
    if (PyErr_Occurred())
        return false;
    auto &graphs = self->probe->graphs;
    auto graph = std::partition_point(graphs.begin(), graphs.end(), [id](const Graph &one) {
        return one.first_id + one.sightings.size() <= id;
    });
    if (graph == graphs.end() || id < graph->first_id || !graphs_are_alive(self)) {
        PyErr_Format(PyExc_LookupError, "there is no job %lu", id);
        return false;
    }
    found.graph = &*graph;
    return found.at(int(id - graph->first_id));
}

// A list of what `make` returns for each item.
template <class Item, class Make> PyObject *list_of(const Item *begin, const Item *end, Make make)
{
    PyObject *list = PyList_New(end - begin);
    for (Py_ssize_t at = 0; list && at < end - begin; at++) {
        if (PyObject *made = make(begin[at]))
            PyList_SET_ITEM(list, at, made);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *keys(ProbeObject *self, PyObject *given)
{
    PyObject *ids = PySequence_Tuple(given);
    if (!ids)
        return nullptr;
    PyObject **items = PySequence_Fast_ITEMS(ids);
    PyObject *result = list_of(items, items + PyTuple_GET_SIZE(ids), [self](PyObject *id) -> PyObject * {
        Found found;
        if (!find(self, id, found))
            return nullptr;
        uint64_t key = mixed(mixed(1, found.graph->first_id + uint64_t(found.index)), found.shapes());
        if (found.node->delegate) // Its index can go to another partition after a resize.
            for (int replaced : *found.node->partition->replaced_nodes)
                key = mixed(key, uint64_t(replaced));
        return PyLong_FromUnsignedLongLong(key);
    });
    Py_DECREF(ids);
    return result;
}

PyObject *text(const char *bytes)
{
    return PyUnicode_DecodeUTF8(bytes ? bytes : "", bytes ? Py_ssize_t(strlen(bytes)) : 0, "replace");
}

PyObject *numbers(const Ints *given)
{
    return given ? list_of(given->begin(), given->end(), PyLong_FromLong) : PyList_New(0);
}

PyObject *tensors(const Graph &graph, const Ints *indexes)
{
    return list_of(indexes->begin(), indexes->end(), [&graph](int index) {
        const Tensor *tensor = tensor_at(graph.context, index);
        if (!tensor)
            return Py_NewRef(Py_None);
        bool as_in_file = size_t(index) < graph.shapes_in_file.size()
                          && graph.shapes_in_file[size_t(index)] == hash_of_shape(*tensor);
        return Py_BuildValue("iNKNNNNN", index, text(tensor->name), (unsigned long long)tensor->bytes,
                             numbers(tensor->shape), numbers(tensor->shape_signature),
                             PyBool_FromLong(tensor->quantization.type),
                             PyBool_FromLong(tensor->allocation_type == IN_MODEL_FILE),
                             PyBool_FromLong(as_in_file));
    });
}

PyObject *node_of(const Found &found)
{
    return Py_BuildValue("iiNNN", found.index, found.registration->builtin_code,
                         text(found.registration->custom_name), tensors(*found.graph, found.node->inputs),
                         tensors(*found.graph, found.node->outputs));
}

PyObject *describe(ProbeObject *self, PyObject *id)
{
    Found found;
    if (!find(self, id, found))
        return nullptr;
    static const Ints none{0};
    const Delegate *delegate = found.node->delegate;
    const Ints *replaced = delegate ? found.node->partition->replaced_nodes : &none;
    int64_t flags = delegate ? delegate->flags : 0;
    PyObject *parts = list_of(replaced->begin(), replaced->end(), [part = found](int index) mutable {
        return part.at(index) ? node_of(part) : nullptr;
    });
    if (!parts)
        return nullptr;
    bool propagated = !(flags & ALLOWS_DYNAMIC_TENSORS) || flags & NEEDS_PROPAGATED_SHAPES;
    return Py_BuildValue("nNNNN", Py_ssize_t(found.graph - self->probe->graphs.data()), node_of(found), parts,
                         PyBool_FromLong(found.shapes() != SHAPES_VARIED), PyBool_FromLong(propagated));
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
    {"_get_native_delegate_pointer", method(pointer), METH_NOARGS, "What an Interpreter asks of a delegate."},
    {"belong_to", method(belong_to), METH_O, "The graphs are read only while this object lives."},
    {"record", method(record), METH_FASTCALL | METH_KEYWORDS,
     "record(buffer, function, *arguments): call it, and write the nodes that it runs to the buffer."},
    {"missed_nodes", method(missed_nodes), METH_NOARGS, "Whether the latest `record` could not time them all."},
    {"keys", method(keys), METH_O, "For each job's id, a number that changes when its description does."},
    {"describe", method(describe), METH_O, "The fields of `Described` in nodes.py, for a job's id."},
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
