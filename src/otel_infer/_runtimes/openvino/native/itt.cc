// What the plugin's copy of ITT calls. An inference is a task that is named by its request's
// handle. In it, each node is a task for its type around a task for its name.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <exception>

#include "collector.h"

namespace {

constexpr char kVariable[] = "INTEL_LIBITTNOTIFY64";

// These four are laid out as in version 3 of ITT.
struct Function {
    const char *name;
    void **pointer, *initial, *without_collector;
    int group;
};

struct Client {
    unsigned char magic[8];
    unsigned long major, minor, build;
    long is_initialized, has_mutex, counter;
    pthread_mutex_t mutex;
    void *library, *error_handler, *paths;
    Function *functions;
};

struct Domain {
    std::atomic<int> is_on;
    void *unused[7];
};

struct Id {
    unsigned long long parts[3];
};

Domain inferences{{1}, {}}, types{}, names{}, others{};
thread_local bool is_attaching, was_attached;

constexpr unsigned kMaxInferenceDepth = 4, kMaxNodeDepth = 16;

struct Node {
    otel_infer_mark mark;
    int exceptions;  // uncaught, as it began. More at its end mean that one is passing through it.
};

struct Inference {
    Lease lease;
    Handle type;  // of the node whose name comes next
    unsigned depth;
    int exceptions;  // as in a `Node`
    Node open[kMaxNodeDepth];
};

// A custom operation can run another model, so inferences nest.
thread_local struct {
    unsigned depth;
    Inference open[kMaxInferenceDepth];
} thread_state;

Inference *recorded_inference() {
    unsigned at = thread_state.depth - 1;
    return at < kMaxInferenceDepth && thread_state.open[at].lease.buffer != 0 ? &thread_state.open[at] : nullptr;
}

void begin_node(Inference &inference, Handle name) {
    unsigned depth = inference.depth++;
    if (depth >= kMaxNodeDepth) return;
    otel_infer_mark parent = depth == 0 ? OTEL_INFER_OUTERMOST : inference.open[depth - 1].mark;
    uint32_t id = depth == 0 ? key_of(name) : (key_of(name) ^ key_of(inference.type)) | 1;
    Node &node = inference.open[depth];
    node.exceptions = std::uncaught_exceptions();
    node.mark = otel_infer_begin(inference.lease.buffer, id, parent);
}

void end_node(Inference &inference) {
    if (inference.depth == 0 || --inference.depth >= kMaxNodeDepth) return;
    Node node = inference.open[inference.depth];
    if (std::uncaught_exceptions() > node.exceptions) otel_infer_fail(node.mark);
    else otel_infer_end(node.mark);
}

void task_begin(const Domain *domain, Id, Id, Handle handle) {
    if (domain == &inferences) {
        if (unsigned at = thread_state.depth++; at < kMaxInferenceDepth) {
            thread_state.open[at].depth = 0;
            thread_state.open[at].exceptions = std::uncaught_exceptions();
            thread_state.open[at].lease = lease_claim(handle);
        }
    } else if (Inference *inference = recorded_inference()) {
        if (domain == &types) inference->type = handle;
        else if (domain == &names) begin_node(*inference, handle);
    }
}

void task_end(const Domain *domain) {
    if (domain == &names) {
        if (Inference *inference = recorded_inference()) end_node(*inference);
    } else if (domain == &inferences && thread_state.depth != 0 && --thread_state.depth < kMaxInferenceDepth) {
        Inference &inference = thread_state.open[thread_state.depth];
        // The ends of nodes go unreported if the claim was released in mid-run.
        while (inference.depth != 0) end_node(inference);
        end_lease(inference.lease, std::uncaught_exceptions() > inference.exceptions);
    }
}

Domain *domain_create(const char *name) {
    std::string_view text = name == nullptr ? "" : name;
    if (text == "ov::phases::cpu::inference") return &inferences;
    if (text == "ov::op::cpu::exec") return &types;
    return text == "ov::op::cpu::details" ? &names : &others;
}

void *implementation_of(std::string_view name) {
    if (name == "__itt_domain_create") return reinterpret_cast<void *>(domain_create);
    if (name == "__itt_string_handle_create") return reinterpret_cast<void *>(make_handle);
    if (name == "__itt_task_begin") return reinterpret_cast<void *>(task_begin);
    return name == "__itt_task_end" ? reinterpret_cast<void *>(task_end) : nullptr;
}

}  // namespace

// Any other library that starts its ITT while the variable is set is left as if it were not.
extern "C" __attribute__((visibility("default"))) void __itt_api_init(Client *client, int) {
    Dl_info library;
    bool is_plugin = is_attaching && client->major == 3 && dladdr(client, &library) != 0 &&
                     std::strstr(library.dli_fname, "openvino_intel_cpu_plugin") != nullptr;
    for (Function *function = client->functions; function->name != nullptr; function++) {
        void *implementation = is_plugin ? implementation_of(function->name) : nullptr;
        *function->pointer = implementation != nullptr ? implementation : function->without_collector;
    }
    was_attached |= is_plugin;
}

// The plugin reads the variable as it is loaded, so no child process need ever see it. It is never
// unloaded, as it would be with its last Core, because it would come back without us.
const char *attach(const char *plugin) {
    Dl_info self;
    if (std::getenv(kVariable) != nullptr) return "INTEL_LIBITTNOTIFY64 names another collector";
    if (dladdr(&inferences, &self) == 0 || setenv(kVariable, self.dli_fname, 0) != 0)
        return "the collector's own file could not be named";
    is_attaching = true;
    void *loaded = dlopen(plugin, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    is_attaching = false;
    unsetenv(kVariable);
    if (loaded == nullptr) return dlerror();
    return was_attached ? nullptr : "its CPU plugin did not ask for an ITT collector";
}

void report_nodes(bool wanted) {
    names.is_on = wanted;
    types.is_on = wanted && has_bodies;
}
