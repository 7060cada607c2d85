// What the parts of the observer hook share.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "otel_infer.h"

// library.cc

// Returns the address of a symbol in onert's libraries. Throws std::runtime_error.
void *find_symbol(const char *symbol);
// Sends onert's own calls of a function, direct and virtual, to another. Throws likewise.
void redirect(const char *symbol, void *replacement);

// graphs.cc

using Shape = std::vector<int32_t>;

struct Node {
    std::string type;
    std::vector<Shape> inputs, outputs;
    uint64_t size = 0;
    bool quantized = false, is_static = true;
    std::string backend;  // which onert tells only as the job first begins
    std::atomic<bool> has_backend{false};

    void read_backend(const void *onert_backend) noexcept;
};

// What one of onert's executors runs. Its id is `first_id`, and its nodes' ids follow.
struct Graph {
    const void *executor = nullptr;
    uint32_t first_id = 0;
    std::atomic<uint16_t> subgraph{0};
    std::vector<Shape> inputs;  // as compiled
    std::vector<Node> nodes;    // by onert's index of the operation
    Graph *older = nullptr;

    bool is_resized() const;
};

// The graphs of one session. They are only ever added, so reading them takes no lock.
class GraphList {
  public:
    ~GraphList();
    Graph *newest() const { return newest_.load(std::memory_order_acquire); }
    // Returns an executor's graph, which it copies the first time, or null if that cannot be read.
    Graph *of(const void *executor) noexcept;

    // Of the latest run: an input's shape was not the compiled one; a graph went unobserved.
    std::atomic<bool> resized{false}, incomplete{false};
    std::atomic<int64_t> ended_ns{0};  // if it was asynchronous, and is over

  private:
    std::atomic<Graph *> newest_{nullptr};
    std::atomic<uint32_t> ids_{0};
};

void resolve_graph_symbols();

// observer.cc

// Asks for the jobs of one nnfw_session, which is only compared and never read.
struct Claim {
    const void *session = nullptr;
    std::shared_ptr<GraphList> graphs;
    otel_infer_buffer buffer = 0;
};

// Exchanges a claim with the calling thread's.
void swap_claim(Claim &claim);
void install();
