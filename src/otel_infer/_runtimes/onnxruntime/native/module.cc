// The step hook as a Python module. The GIL keeps its calls apart.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hook.h"

namespace {

constexpr char kSession[] = "otel_infer.session", kClaim[] = "otel_infer.claim";

ort::Offsets offsets;
PyTypeObject *bound_type;  // of the native session within Python's
PyObject *bound_name;      // of the member that holds it

// One instrumented session. `set_providers`, or a provider that fails, gives it a new native one.
struct Session {
    std::shared_ptr<Graphs> graphs;
    PyObject *on_lost;           // is told why a run's nodes are not recorded
    PyObject *native = nullptr;  // a weak reference
};

Session *session_in(PyObject *capsule) { return static_cast<Session *>(PyCapsule_GetPointer(capsule, kSession)); }

bool refers_to(PyObject *weak, PyObject *native) {
    PyObject *found = weak == nullptr ? nullptr : PyObject_CallNoArgs(weak);
    Py_XDECREF(found);
    return found != nullptr && found == native;
}

// Returns a borrowed reference to the native session, or null with no error if it is of another type.
PyObject *native_of(PyObject *owner) {
    PyObject *native = PyObject_GetAttr(owner, bound_name);
    if (native == nullptr) return PyErr_Clear(), nullptr;
    bool is_usable = Py_IS_TYPE(native, bound_type) && Py_REFCNT(native) > 1;
    Py_DECREF(native);
    return is_usable ? native : nullptr;
}

bool report_loss(Session &session, const char *why) {
    PyObject *result = PyObject_CallFunction(session.on_lost, "s", why);
    Py_XDECREF(result);
    return result != nullptr;
}

// Claims a run's nodes. If it returns null, `why` says why, or else an error is set.
Claim *claim_for(Session &session, PyObject *owner, otel_infer_buffer buffer, const bool *terminate, const char *&why) {
    PyObject *native = native_of(owner);
    const void *bound = native ? ort::member<const void *>(native, sizeof(PyObject)) : nullptr;
    const void *inner = bound ? ort::member<const void *>(bound, offsets.session) : nullptr;
    if (inner == nullptr) return why = "its native session has been replaced by another kind of object", nullptr;
    const void *state = ort::member<const void *>(inner, offsets.state);
    if (!refers_to(session.native, native)) {
        Py_XSETREF(session.native, PyWeakref_NewRef(native, nullptr));
        if (session.native == nullptr) return nullptr;
        session.graphs->retire();
    }
    Claim *claimed = claim(state, terminate, buffer, session.graphs);
    if (claimed == nullptr) why = "too many runs were being recorded at once";
    return claimed;
}

PyObject *py_record(PyObject *, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) try {
    if (count < 3) return PyErr_Format(PyExc_TypeError, "expected a session, a method and a buffer");
    Session *session = session_in(arguments[0]);
    otel_infer_buffer buffer = session ? PyLong_AsUnsignedLongLong(arguments[2]) : 0;
    const char *why = nullptr;
    bool is_wanted = buffer && count > 3 && !PyErr_Occurred();
    Claim *claimed = is_wanted ? claim_for(*session, arguments[3], buffer, nullptr, why) : nullptr;
    if (PyErr_Occurred() || (why != nullptr && !report_loss(*session, why))) return nullptr;
    PyObject *native_before = claimed ? Py_NewRef(session->native) : nullptr;
    if (claimed != nullptr) set_thread_claim(claimed);
    PyObject *result = PyObject_Vectorcall(arguments[1], arguments + 3, count - 3, keywords);
    // Not back to an outer one, since greenlets can end their calls in any order.
    if (claimed != nullptr) set_thread_claim(nullptr), release(claimed);
    if (claimed != nullptr && result != nullptr && !refers_to(native_before, native_of(arguments[3])) &&
        !report_loss(*session, "its session was made again while it ran"))
        Py_CLEAR(result);
    Py_XDECREF(native_before);
    return result;
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

PyObject *py_claim(PyObject *, PyObject *args) {
    PyObject *capsule, *owner;
    unsigned long long buffer, terminate;
    if (!PyArg_ParseTuple(args, "OOKK", &capsule, &owner, &buffer, &terminate) || !session_in(capsule)) return nullptr;
    const char *why = nullptr;
    Claim *claimed = claim_for(*session_in(capsule), owner, buffer, reinterpret_cast<const bool *>(terminate), why);
    if (claimed == nullptr) return why == nullptr ? nullptr : PyUnicode_FromString(why);
    capsule = PyCapsule_New(claimed, kClaim, [](PyObject *freed) {
        release(static_cast<Claim *>(PyCapsule_GetPointer(freed, kClaim)));
    });
    if (capsule == nullptr) release(claimed);
    return capsule;
}

PyObject *py_install(PyObject *, PyObject *args) {
    unsigned long long table;
    PyObject *type, *name;
    if (!PyArg_ParseTuple(args, "KO!U(nnnnnnnn)", &table, &PyType_Type, &type, &name, &offsets.session, &offsets.state,
                          &offsets.kernels, &offsets.definitions, &offsets.provider, &offsets.declared,
                          &offsets.dimensions, &offsets.rank))
        return nullptr;
    bound_type = reinterpret_cast<PyTypeObject *>(Py_NewRef(type));
    bound_name = Py_NewRef(name);
    if (const char *problem = install(table, offsets)) return PyErr_Format(PyExc_RuntimeError, "%s", problem);
    Py_RETURN_NONE;
}

void free_session(Session *session) {
    Py_DECREF(session->on_lost);
    Py_XDECREF(session->native);
    delete session;
}

PyObject *py_new_session(PyObject *, PyObject *on_lost) {
    auto *session = new Session{std::make_shared<Graphs>(), Py_NewRef(on_lost)};
    PyObject *capsule = PyCapsule_New(session, kSession, [](PyObject *freed) { free_session(session_in(freed)); });
    if (capsule == nullptr) free_session(session);
    return capsule;
}

PyObject *py_node(PyObject *, PyObject *args) {
    PyObject *capsule;
    unsigned int id;
    if (!PyArg_ParseTuple(args, "OI", &capsule, &id) || !session_in(capsule)) return nullptr;
    for (const Graph *graph = session_in(capsule)->graphs->newest(); graph != nullptr; graph = graph->older) {
        if (unsigned int index = id - graph->first_id; index < graph->nodes.size()) {
            const Node &node = graph->nodes[index];
            std::string declared;
            for (const std::string &text : node.declared) declared.append(text).append(";");
            return Py_BuildValue("yyyIs", node.name.c_str(), node.type.c_str(), node.provider.c_str(), index,
                                 declared.c_str());
        }
    }
    return PyErr_Format(PyExc_LookupError, "no node has the id %u", id);
}

PyObject *py_read_note(PyObject *, PyObject *note) {
    if (!PyBytes_Check(note)) return PyErr_Format(PyExc_TypeError, "expected bytes");
    Shapes shapes = read_note(reinterpret_cast<unsigned char *>(PyBytes_AS_STRING(note)), PyBytes_GET_SIZE(note));
    return Py_BuildValue("IKss", shapes.id, static_cast<unsigned long long>(shapes.bytes), shapes.texts[0].c_str(),
                         shapes.texts[1].c_str());
}

// C++ reports a lack of memory by an exception, which must not reach the interpreter.
template <PyCFunction function> PyObject *guarded(PyObject *module, PyObject *args) try {
    return function(module, args);
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

PyMethodDef functions[] = {
    {"install", guarded<py_install>, METH_VARARGS,
     "install(table, native_type, member, offsets): put the hook in place, for good."},
    {"new_session", guarded<py_new_session>, METH_O, "new_session(on_lost): where a session's nodes get their ids."},
    {"record", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(py_record)), METH_FASTCALL | METH_KEYWORDS,
     "record(session, method, buffer, owner, ...): call the owner's method, and record its nodes."},
    {"claim", guarded<py_claim>, METH_VARARGS,
     "claim(session, owner, buffer, terminate): record an asynchronous run until the result is freed.\n"
     "If it cannot, the result is a text that says why."},
    {"node", guarded<py_node>, METH_VARARGS,
     "node(session, id): its name, type and provider, its index in its graph, and its declared inputs,\n"
     "each of which ends with a semicolon."},
    {"read_note", guarded<py_read_note>, METH_O, "read_note(note): a node's id, its size, its inputs and its outputs."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_step_hook", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__step_hook() { return PyModule_Create(&definition); }
