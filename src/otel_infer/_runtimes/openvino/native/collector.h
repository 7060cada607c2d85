// An ITT collector for OpenVINO's CPU plugin.
//
// The plugin asks for a handle for each text that it will report, and never gives one back. It
// only passes them on, so ours are numbers and take no memory. A node's handle is a hash of its
// name. Each request asks for one of its own, which is how its inferences are known on any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "otel_infer.h"

// itt.cc

// Loads the plugin, with this library as its collector. Returns the problem, or null.
const char *attach(const char *plugin);
// While nobody records, the plugin skips its calls for nodes.
void report_nodes(bool wanted);

// handles.cc

using Handle = uintptr_t;
using Texts = std::vector<std::string>;

Handle make_handle(const char *text) noexcept;
// Returns an even hash. A job's id is the key of its name. That of a node in a body is the keys
// of its name and its type combined by XOR, plus 1.
uint32_t key_of(std::string_view text);
inline uint32_t key_of(Handle handle) { return static_cast<uint32_t>(handle >> 32); }
Texts node_types();
// Whether any model has had a node with a body. Only the nodes in those need their types reported.
extern std::atomic<bool> has_bodies;

// Collects the handles of the requests that the calling thread makes while it lives.
struct RequestCapture {
    RequestCapture();
    ~RequestCapture();
    std::vector<Handle> handles;
    RequestCapture *outer;
};

// Collects the texts of all threads while it lives, since a model is compiled on several.
struct TextCapture {
    TextCapture();
    ~TextCapture();
    Texts texts() const;
    size_t first;
};

// claims.cc

// Says where one request's next inference is recorded. The GIL guards its plain members.
struct Claim {
    std::atomic<uint64_t> begun;  // its generation, above the count of inferences in the low byte
    std::atomic<Handle> request;
    std::atomic<otel_infer_buffer> buffer;
    std::atomic<int64_t> ended;  // the time, or until then minus its generation
    std::atomic<int64_t> failed;  // the latest generation whose inference threw
    unsigned holders;
    bool is_contested;  // Two calls wanted the request at once, so either may have run first.

    unsigned inferences() const { return begun.load() & 255; }
};

// An inference's hold on a claim, which may be released and used again before the inference ends.
struct Lease {
    Claim *claim;
    int64_t generation;
    otel_infer_buffer buffer;
};

Claim *claim(Handle request, otel_infer_buffer buffer);  // null if there is no room
void release(Claim *claim);
Lease lease_claim(Handle request);  // as an inference begins; empty unless it is the claim's first
void end_lease(Lease lease, bool failed);
