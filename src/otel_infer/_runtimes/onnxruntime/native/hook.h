// The step hook: it times each node that ONNX Runtime launches, in the runs that have claimed it.
// Only module.cc knows Python.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "layout.h"
#include "otel_infer.h"

// graphs.cc: which node a step launches.

struct Node {
    std::string name, type, provider;
    // Only of a node that may pack its weights: the declared type and shape of each input that it has.
    // One is empty unless it is a fixed shape of two dimensions or more.
    std::vector<std::string> declared;
};

// How many tensors a node has. It is kept apart from the names, since each step reads it.
struct Arity {
    uint32_t inputs, implicit_inputs, outputs;
};

// A main graph, or the body of a Loop or an If. A node's id is `first_id` plus its index.
struct Graph {
    const void *state;
    uint32_t first_id;
    std::vector<Node> nodes;
    std::vector<Arity> arities;
    const Graph *older;
};

// The graphs of one session, each copied when it first runs, so that no name outlives its owner.
class Graphs {
public:
    ~Graphs();
    const Graph *find(const void *state, const ort::Offsets &) noexcept;  // null without memory
    const Graph *newest() const { return newest_.load(); }
    // The session was made again, perhaps at the same addresses. The old ids keep their meaning.
    void retire() { retired_ = newest(); }

private:
    std::atomic<const Graph *> newest_{nullptr}, retired_{nullptr};
};

// claims.cc: which run a step belongs to.

// Asks for the nodes of one run, and says how to recognise its steps.
struct Claim {
    std::atomic<uint64_t> serial;  // 0 while free
    std::atomic<const void *> state;  // of its session's main graph
    // An asynchronous run is known by `terminate` in its RunOptions, which every step is given.
    std::atomic<const bool *> terminate;
    // A blocking call has null there. Its steps are known by the thread that runs them or, under
    // ORT_PARALLEL, by their context, which lies on that thread's stack.
    std::atomic<uintptr_t> thread, stack_low, stack_high;
    std::atomic<uint32_t> users;  // steps under way, which keep the members below unchanged
    otel_infer_buffer buffer;
    Graphs *graphs;
};

// The caller must not call these two concurrently. `claim` returns null if there is no room.
Claim *claim(const void *state, const bool *terminate, otel_infer_buffer, std::shared_ptr<Graphs>);
void release(Claim *);
// Finds a step's claim, from any thread. Take one off the result's `users` when done with it.
Claim *use_claim(const void *state, const bool *terminate, const void *context);

// shapes.cc: the note that each entry gets, of the tensors that its node took and gave.

class ShapeNote {
public:
    void begin(uint32_t id);
    void add_tensors(const ort::Context &, size_t node_index, size_t first, size_t count);
    void end_inputs();
    // It is empty if it has outgrown its room.
    std::string_view bytes() const { return {reinterpret_cast<const char *>(bytes_), size_ <= sizeof bytes_ ? size_ : 0}; }

private:
    void write_varint(uint64_t number);
    size_t size_ = 0;
    unsigned char bytes_[OTEL_INFER_LONGEST_NOTE];
};

struct Shapes {
    uint32_t id = 0;
    std::string texts[2];  // of the inputs, and of the outputs
    uint64_t bytes = 0;
};

const char *element_name(uint64_t type);
Shapes read_note(const unsigned char *note, size_t size);

// step.cc: gives the calling thread's steps their claim with no search, until it is given null.
void set_thread_claim(Claim *);

// vtable.cc and step.cc: putting the hook in place. Each returns why it cannot, or null.

const char *replace_execute(void *replacement, std::atomic<void *> &original);
const char *install(uintptr_t table, ort::Offsets);
