// Writes a run's modules, and the outermost operators within them, to one buffer.
//
// It is built without PyTorch's headers, so `Callback` and `Context` mirror private types.
// trial.py checks them before this is loaded into a program.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstring>
#include <exception>
#include <new>
#include <utility>
#include <vector>

#include "otel_infer.h"

namespace {

// A std::unique_ptr that is always empty. Having a destructor makes it be returned as one is.
struct Context {
    void *pointer = nullptr;
    ~Context() {}
};

// at::RecordFunctionCallback. The first scope is that of operators.
struct Callback {
    Context (*start)(const void *function);
    void (*end)(const void *function, void *context);
    double probability;
    bool scopes[10], inputs, outputs, ids;
};

uint64_t (*add_callback)(Callback);
void (*remove_callback)(uint64_t), (*disable_callback)(uint64_t), (*reenable_callback)(uint64_t);
const char *(*name_of)(const void *function);

struct Operator {
    std::atomic<const char *> name;
    std::atomic<uint64_t> hash;  // of that, and set after it
    std::atomic<bool> is_composite;  // whether it has been seen to call several others
};

// An operator's id is its slot in `operators`, with the top bit set. A module's id is its place in a list.
constexpr uint32_t kOperator = 1u << 31, kMaxNames = 8192, kMaxProbes = 64;
// Each operator leaves the caches cold, so the first few probes are all in one page.
constexpr uint32_t kNearSlots = 4096 / sizeof(Operator), kNearProbes = 4;
alignas(4096) Operator operators[kMaxNames + 1];
constexpr uint32_t kRegion = 0;
// PyTorch takes a slower path for each operator that it reports, even one within another. From so
// many of those, it is cheaper to switch our callback off meanwhile.
constexpr unsigned kCompositeCalls = 4;

// A region, such as "Torch-Compiled Region", has no namespace. We look through those.
bool is_operator(const char *name) {
    const char *end = name + strcspn(name, ": ");
    return end[0] == ':' && end[1] == ':' && strncmp(name, "profiler::", 10) != 0;
}

// Interns a name with no lock, since operators run without the GIL. Names with no slot share `kMaxNames`.
uint32_t id_of_operator(const char *name) {
    uint64_t hash = 14695981039346656037u;
    for (const char *at = name; *at; at++) hash = (hash ^ static_cast<unsigned char>(*at)) * 1099511628211u;
    for (uint32_t probe = 0; probe < kMaxProbes; probe++) {
        uint32_t slot = (hash + probe) % (probe < kNearProbes ? kNearSlots : kMaxNames);
        Operator &entry = operators[slot];
        // The hash alone will do, and spares a known name two cold calls and a look at its copy.
        if (entry.hash.load(std::memory_order_acquire) == hash) return kOperator | slot;
        if (probe == 0 && !is_operator(name)) return kRegion;
        const char *existing = entry.name.load(std::memory_order_acquire);
        if (existing == nullptr) {
            char *copy = strdup(name);
            if (copy == nullptr) break;
            if (entry.name.compare_exchange_strong(existing, copy)) return entry.hash = hash, kOperator | slot;
            free(copy);
        }
        if (strcmp(existing, name) == 0) return kOperator | slot;
    }
    return kOperator | kMaxNames;
}

// Where a thread's operators go. It cannot dangle: writing to the buffer of a run that has ended does nothing.
struct Target {
    otel_infer_buffer buffer;
    otel_infer_mark parent;
};

struct ThreadState {
    Target target;
    const void *function;  // the outermost operator, while it runs
    Operator *running;  // likewise
    otel_infer_mark mark;
    unsigned inner_calls;
    int exceptions, open_writers;
    uint64_t callback, disabled_callback;
};

thread_local ThreadState this_thread;

Context on_start(const void *function) {
    ThreadState &state = this_thread;
    if (state.function != nullptr) {
        if (++state.inner_calls == kCompositeCalls) state.running->is_composite = true;
    } else if (state.target.buffer != 0) {
        const char *name = name_of(function);
        if (uint32_t id = name == nullptr ? kRegion : id_of_operator(name); id != kRegion) {
            state.function = function;
            state.running = &operators[id & ~kOperator];
            state.inner_calls = 0;
            state.exceptions = std::uncaught_exceptions();
            if (state.running->is_composite) disable_callback(state.disabled_callback = state.callback);
            state.mark = otel_infer_begin(state.target.buffer, id, state.target.parent);
        }
    }
    return {};
}

// PyTorch calls this for each operator whose start it reported, even if the callback is now off.
void on_end(const void *function, void *) {
    ThreadState &state = this_thread;
    if (function == state.function) {
        state.function = nullptr;
        (std::uncaught_exceptions() > state.exceptions ? otel_infer_fail : otel_infer_end)(state.mark);
        if (uint64_t callback = std::exchange(state.disabled_callback, 0)) reenable_callback(callback);
    }
}

struct OpenModule {
    PyObject *job;  // kept alive by `jobs`
    otel_infer_mark mark;
    pthread_t thread;
};

// Writes one run's jobs. The GIL is its lock.
struct Writer {
    PyObject_HEAD
    PyObject *ids, *jobs;
    long next_id;  // Ids are given in the order of the first calls, which later runs mostly repeat.
    otel_infer_buffer buffer;
    pthread_t thread;
    bool is_open;
    Target before;
    std::vector<OpenModule> open;
};

otel_infer_mark innermost(Writer *self, pthread_t thread) {
    for (auto at = self->open.rbegin(); at != self->open.rend(); ++at)
        if (at->thread == thread) return at->mark;
    return OTEL_INFER_OUTERMOST;
}

// Makes the innermost open module the parent of the run's next operators.
void update_target(Writer *self, pthread_t thread) {
    if (thread == self->thread) this_thread.target = {self->buffer, innermost(self, thread)};
}

long id_of_module(Writer *self, PyObject *job) {
    if (self->next_id < PyList_GET_SIZE(self->jobs) && PyList_GET_ITEM(self->jobs, self->next_id) == job)
        return self->next_id;
    if (PyObject *existing = PyDict_GetItemWithError(self->ids, job)) return PyLong_AsLong(existing);
    if (PyErr_Occurred() || PyList_Append(self->jobs, job) < 0) return -1;
    long id = PyList_GET_SIZE(self->jobs) - 1;
    PyObject *number = PyLong_FromLong(id);
    bool failed = number == nullptr || PyDict_SetItem(self->ids, job, number) < 0;
    Py_XDECREF(number);
    return failed ? -1 : id;
}

PyObject *Writer_open(Writer *self, PyObject *) {
    if (!self->is_open) {
        try {
            if (this_thread.open_writers == 0)
                this_thread.callback = add_callback({on_start, on_end, 1.0, {true}, false, false, false});
        } catch (const std::exception &error) {
            return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
        }
        this_thread.open_writers++;
        self->is_open = true;
        self->before = this_thread.target;
        update_target(self, self->thread = pthread_self());
    }
    Py_RETURN_NONE;
}

PyObject *Writer_begin(Writer *self, PyObject *job) {
    long id = id_of_module(self, job);
    if (id < 0) return nullptr;
    self->next_id = id + 1;
    if (!self->is_open) Py_RETURN_NONE;
    pthread_t thread = pthread_self();
    otel_infer_mark mark = otel_infer_begin(self->buffer, static_cast<uint32_t>(id), innermost(self, thread));
    try {
        self->open.push_back({job, mark, thread});
    } catch (const std::bad_alloc &) {
        otel_infer_end(mark);
    }
    update_target(self, thread);
    Py_RETURN_NONE;
}

// Ends a module, and what this thread began within it, whose end a signal's exception may have skipped.
PyObject *end_module(Writer *self, PyObject *job, int failed) {
    pthread_t thread = pthread_self();
    auto &open = self->open;
    size_t found = open.size();
    while (found > 0 && !(open[found - 1].job == job && open[found - 1].thread == thread)) found--;
    if (found == 0) Py_RETURN_FALSE;
    for (size_t at = open.size(); at-- >= found;) {
        if (open[at].thread == thread) {
            (failed && open[at].job == job ? otel_infer_fail : otel_infer_end)(open[at].mark);
            open.erase(open.begin() + static_cast<std::ptrdiff_t>(at));
        }
    }
    update_target(self, thread);
    Py_RETURN_TRUE;
}

PyObject *Writer_end(Writer *self, PyObject *job) { return end_module(self, job, 0); }

PyObject *Writer_fail(Writer *self, PyObject *job) { return end_module(self, job, 1); }

PyObject *Writer_close(Writer *self, PyObject *) {
    for (; !self->open.empty(); self->open.pop_back()) otel_infer_end(self->open.back().mark);
    if (self->is_open && self->thread == pthread_self()) {
        this_thread.target = self->before;
        if (--this_thread.open_writers == 0) {
            this_thread.target = {};
            this_thread.disabled_callback = 0;
            remove_callback(this_thread.callback);
        }
    }
    self->is_open = false;
    Py_RETURN_NONE;
}

PyObject *Writer_new(PyTypeObject *type, PyObject *args, PyObject *) {
    PyObject *ids, *jobs;
    unsigned long long buffer;
    if (!PyArg_ParseTuple(args, "KO!O!", &buffer, &PyDict_Type, &ids, &PyList_Type, &jobs)) return nullptr;
    if (name_of == nullptr) return PyErr_Format(PyExc_RuntimeError, "the hook is not installed");
    auto *self = reinterpret_cast<Writer *>(type->tp_alloc(type, 0));
    if (self == nullptr) return nullptr;
    new (&self->open) std::vector<OpenModule>();
    self->ids = Py_NewRef(ids);
    self->jobs = Py_NewRef(jobs);
    self->buffer = buffer;
    return reinterpret_cast<PyObject *>(self);
}

void Writer_dealloc(Writer *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(Writer_close(self, nullptr));
    self->open.~vector();
    Py_DECREF(self->ids);
    Py_DECREF(self->jobs);
    type->tp_free(self);
    Py_DECREF(type);
}

template <typename Function>
bool find_symbol(void *library, const char *symbol, Function &found) {
    found = library == nullptr ? nullptr : reinterpret_cast<Function>(dlsym(library, symbol));
    return found != nullptr;
}

PyObject *py_install(PyObject *, PyObject *address) {
    void *table = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return nullptr;
    if (!otel_infer_connect(reinterpret_cast<uintptr_t>(table)))
        return PyErr_Format(PyExc_RuntimeError, "the C core is of another version");
    void *torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
    if (!find_symbol(torch, "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE", add_callback) ||
        !find_symbol(torch, "_ZN2at14removeCallbackEm", remove_callback) ||
        !find_symbol(torch, "_ZN2at15disableCallbackEm", disable_callback) ||
        !find_symbol(torch, "_ZN2at16reenableCallbackEm", reenable_callback) ||
        !find_symbol(torch, "_ZNK2at14RecordFunction4nameEv", name_of))
        return PyErr_Format(PyExc_RuntimeError, "its library lacks the RecordFunction callbacks");
    Py_RETURN_NONE;
}

PyObject *py_operator_name(PyObject *, PyObject *id) {
    unsigned long slot = PyLong_AsUnsignedLong(id) & ~kOperator;
    if (PyErr_Occurred()) return nullptr;
    const char *name = slot < kMaxNames ? operators[slot].name.load() : nullptr;
    name = name == nullptr ? "(another operator)" : name;
    return PyUnicode_DecodeUTF8(name, static_cast<Py_ssize_t>(strlen(name)), "replace");
}

PyMethodDef writer_methods[] = {
    {"open", reinterpret_cast<PyCFunction>(Writer_open), METH_NOARGS, "Record this thread's operators."},
    {"begin", reinterpret_cast<PyCFunction>(Writer_begin), METH_O, nullptr},
    {"end", reinterpret_cast<PyCFunction>(Writer_end), METH_O, nullptr},
    {"fail", reinterpret_cast<PyCFunction>(Writer_fail), METH_O, "End a job as failed. False if it was not open."},
    {"close", reinterpret_cast<PyCFunction>(Writer_close), METH_NOARGS, "Stop recording, on the thread that opened it."},
    {nullptr, nullptr, 0, nullptr},
};

PyType_Slot writer_slots[] = {
    {Py_tp_new, reinterpret_cast<void *>(Writer_new)},
    {Py_tp_dealloc, reinterpret_cast<void *>(Writer_dealloc)},
    {Py_tp_methods, writer_methods},
    {0, nullptr},
};

PyType_Spec writer_spec = {"otel_infer._runtimes.torch.operators._operator_hook.Writer", sizeof(Writer), 0,
                        Py_TPFLAGS_DEFAULT, writer_slots};

PyMethodDef functions[] = {
    {"install", py_install, METH_O, nullptr},
    {"operator_name", py_operator_name, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_operator_hook", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__operator_hook(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module == nullptr ? nullptr : PyType_FromSpec(&writer_spec);
    if (type == nullptr || PyModule_AddObjectRef(module, "Writer", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
