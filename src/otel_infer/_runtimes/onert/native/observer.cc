// Gives one execution of a graph an observer of ours, in front of onert's own.
//
// An executor is handed its list of observers at each execution, and passes that list to its
// worker threads. So a job finds its run through the observer itself, on whatever thread it runs.
#include <chrono>
#include <utility>

#include "hook.h"
#include "layout.h"

namespace {

using layout::call_virtual;

// Where a graph that starts on this thread belongs.
struct Place {
    Graphs *graphs = nullptr;
    otel_infer_buffer buffer = 0;
    bool is_in_job = false;
    otel_infer_mark job = OTEL_INFER_OUTERMOST;
};

thread_local Place here;
thread_local Claim claimed;

class Moved {
  public:
    explicit Moved(Place place) : before_(std::exchange(here, place)) {}
    Moved(const Moved &) = delete;
    ~Moved() { here = before_; }

  private:
    Place before_;
};

Place place_of(const Claim &claim) { return {claim.graphs.get(), claim.buffer}; }

struct Observer {
    void *const *virtuals;
    const layout::Observers &theirs;
    Graph &graph;
    Place outer;
    otel_infer_mark subgraph = OTEL_INFER_OUTERMOST;  // A main graph is the run itself.

    template <typename... Arguments> void tell_theirs(layout::ObserverSlot slot, Arguments... arguments) {
        for (void *observer : theirs) call_virtual<void>(observer, slot, arguments...);
    }

    // onert has no call for a failure: its exception skips the ends.
    ~Observer() {
        otel_infer_fail(here.job);
        otel_infer_fail(subgraph);
    }
};

// Theirs begin before ours and end after, so that our times leave their work out.
void subgraph_begins(Observer *self, uint16_t subgraph) {
    self->tell_theirs(layout::kSubgraphBegin, subgraph);
    self->graph.subgraph.store(subgraph, std::memory_order_relaxed);
    if (self->outer.is_in_job)
        self->subgraph = otel_infer_begin(self->outer.buffer, self->graph.first_id, self->outer.job);
}

void job_begins(Observer *self, void *executor, uint16_t subgraph, uint32_t index, const void *backend) {
    self->tell_theirs(layout::kJobBegin, executor, subgraph, index, backend);
    Graph &graph = self->graph;
    if (index >= graph.nodes.size()) {
        self->outer.graphs->incomplete = true;
        return;
    }
    Node &node = graph.nodes[index];
    if (!node.has_backend.load(std::memory_order_relaxed)) node.note_backend(backend);
    otel_infer_mark job = otel_infer_begin(self->outer.buffer, graph.first_id + 1 + index, self->subgraph);
    here = {self->outer.graphs, self->outer.buffer, true, job};
}

void job_ends(Observer *self, void *executor, uint16_t subgraph, uint32_t index, const void *backend) {
    otel_infer_end(std::exchange(here, {}).job);
    self->tell_theirs(layout::kJobEnd, executor, subgraph, index, backend);
}

void subgraph_ends(Observer *self, uint16_t subgraph) {
    otel_infer_end(std::exchange(self->subgraph, OTEL_INFER_OUTERMOST));
    self->tell_theirs(layout::kSubgraphEnd, subgraph);
}

void *const kVirtuals[layout::kObserverSlots] = {
    reinterpret_cast<void *>(subgraph_begins),
    reinterpret_cast<void *>(job_begins),
    reinterpret_cast<void *>(job_ends),
    reinterpret_cast<void *>(subgraph_ends),
};

// libstdc++'s std::list with one element, built by hand so that it needs no allocation.
struct ListOfOne {
    struct Link {
        Link *next, *previous;
        uintptr_t value;  // in the head, the length
    } head, only;

    explicit ListOfOne(Observer &observer)
        : head{&only, &only, 1}, only{&head, &head, reinterpret_cast<uintptr_t>(&observer)} {}
};

enum Executor { kLinear, kDataflow, kParallel, kExecutors };
void (*execute_graph[kExecutors])(void *executor, const void *observers);

template <Executor kind> void observe_graph(void *executor, const void *observers) {
    Place outer = here;
    Graph *graph = outer.buffer == 0 ? nullptr : outer.graphs->of(executor);
    Moved between_jobs({});
    if (graph == nullptr) return execute_graph[kind](executor, observers);
    if (graph->is_resized()) outer.graphs->resized = true;
    Observer observer{kVirtuals, *static_cast<const layout::Observers *>(observers), *graph, outer};
    ListOfOne ours(observer);
    execute_graph[kind](executor, &ours);
}

enum Call { kBlocking, kAsynchronous, kCalls };
int (*run_session[kCalls])(void *session);

// Python code can run another session within the claimed one's call.
template <Call kind> int run_if_claimed(void *session) {
    Moved within(claimed.session == session ? place_of(claimed) : Place{});
    return run_session[kind](session);
}

// An asynchronous run starts a thread, which collects the claim that was left for its Execution.
struct Handover {
    std::atomic<void *> execution{nullptr};  // or the handover's own address, while it is in use
    Claim claim;
};

constexpr int kHandovers = 256;
Handover *const handovers = new Handover[kHandovers];  // never freed, as a thread can outlive main
std::atomic<int> uncollected{0};  // so that other runs need not search them
void (*start_thread)(void *execution);
void (*execute)(void *execution);

Handover *reserve(void *execution) {
    for (Handover *one = handovers; one < handovers + kHandovers; one++) {
        void *expected = execution;
        if (one->execution.load() == expected && one->execution.compare_exchange_strong(expected, one)) return one;
    }
    return nullptr;
}

Claim collect(void *execution) {
    Claim claim;
    if (Handover *left = uncollected > 0 ? reserve(execution) : nullptr) {
        uncollected--;
        std::swap(claim, left->claim);
        left->execution = nullptr;
    }
    return claim;
}

void start_thread_with_claim(void *execution) {
    collect(execution);  // One is left over if its thread failed to start, or was lost in a fork.
    if (here.graphs != nullptr) {
        if (Handover *free = reserve(nullptr)) {
            uncollected++;
            free->claim = claimed;
            free->execution = execution;
        } else {
            here.graphs->incomplete = true;
        }
    }
    start_thread(execution);
}

// onert makes a pointer to a member of this address, and an odd one would mean a virtual function.
[[gnu::aligned(16)]] void execute_with_claim(void *execution) {
    if (here.graphs != nullptr) return execute(execution);
    Claim claim = collect(execution);
    Moved within(place_of(claim));
    execute(execution);
    if (claim.graphs == nullptr) return;
    // This is the clock of Python's time.monotonic_ns().
    claim.graphs->ended_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Wrap {
    const char *symbol;
    void **original, *replacement;

    template <typename Function>
    Wrap(const char *name, Function *&theirs, Function *ours)
        : symbol(name), original(reinterpret_cast<void **>(&theirs)), replacement(reinterpret_cast<void *>(ours)) {}
};

}  // namespace

void swap_claim(Claim &claim) { std::swap(claim, claimed); }

// If it fails half way, what is in place only passes calls on, since nobody makes a claim.
void install() {
    const Wrap wraps[] = {
        {"_ZN5onert4exec14LinearExecutor11executeImplERKNS0_17ExecutionObserveeE", execute_graph[kLinear],
         observe_graph<kLinear>},
        {"_ZN5onert4exec16DataflowExecutor11executeImplERKNS0_17ExecutionObserveeE", execute_graph[kDataflow],
         observe_graph<kDataflow>},
        {"_ZN5onert4exec16ParallelExecutor11executeImplERKNS0_17ExecutionObserveeE", execute_graph[kParallel],
         observe_graph<kParallel>},
        {"_ZN5onert4exec9Execution7executeEv", execute, execute_with_claim},
        {"_ZN5onert4exec9Execution12startExecuteEv", start_thread, start_thread_with_claim},
        {"_ZN12nnfw_session3runEv", run_session[kBlocking], run_if_claimed<kBlocking>},
        {"_ZN12nnfw_session9run_asyncEv", run_session[kAsynchronous], run_if_claimed<kAsynchronous>},
    };
    find_graph_readers();
    for (const Wrap &wrap : wraps) *wrap.original = find_symbol(wrap.symbol);
    for (const Wrap &wrap : wraps) redirect(wrap.symbol, wrap.replacement);
}
