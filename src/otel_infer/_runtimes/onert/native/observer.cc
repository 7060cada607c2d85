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

// The run, and perhaps the job, to which a graph that starts on this thread belongs.
struct RunContext {
    GraphList *graphs = nullptr;
    otel_infer_buffer buffer = 0;
    bool is_in_job = false;
    otel_infer_mark job = OTEL_INFER_OUTERMOST;
};

thread_local RunContext thread_context;
thread_local Claim thread_claim;

// Sets the thread's context while it lives.
class ScopedContext {
  public:
    explicit ScopedContext(RunContext context) : saved_(std::exchange(thread_context, context)) {}
    ScopedContext(const ScopedContext &) = delete;
    ~ScopedContext() { thread_context = saved_; }

  private:
    RunContext saved_;
};

RunContext context_of(const Claim &claim) { return {claim.graphs.get(), claim.buffer}; }

struct Observer {
    void *const *virtuals;
    const layout::Observers &onert_observers;
    Graph &graph;
    RunContext outer;
    otel_infer_mark subgraph = OTEL_INFER_OUTERMOST;  // A main graph is the run itself.

    template <typename... Arguments> void notify_onert(layout::ObserverSlot slot, Arguments... arguments) {
        for (void *observer : onert_observers) call_virtual<void>(observer, slot, arguments...);
    }

    // onert has no call for a failure: its exception skips the ends.
    ~Observer() {
        otel_infer_fail(thread_context.job);
        otel_infer_fail(subgraph);
    }
};

// onert's observers begin before ours and end after, so that our times leave their work out.
void subgraph_begins(Observer *self, uint16_t subgraph) {
    self->notify_onert(layout::kSubgraphBegin, subgraph);
    self->graph.subgraph.store(subgraph, std::memory_order_relaxed);
    if (self->outer.is_in_job)
        self->subgraph = otel_infer_begin(self->outer.buffer, self->graph.first_id, self->outer.job);
}

void job_begins(Observer *self, void *executor, uint16_t subgraph, uint32_t index, const void *backend) {
    self->notify_onert(layout::kJobBegin, executor, subgraph, index, backend);
    Graph &graph = self->graph;
    if (index >= graph.nodes.size()) {
        self->outer.graphs->incomplete = true;
        return;
    }
    Node &node = graph.nodes[index];
    if (!node.has_backend.load(std::memory_order_relaxed)) node.read_backend(backend);
    otel_infer_mark job = otel_infer_begin(self->outer.buffer, graph.first_id + 1 + index, self->subgraph);
    thread_context = {self->outer.graphs, self->outer.buffer, true, job};
}

void job_ends(Observer *self, void *executor, uint16_t subgraph, uint32_t index, const void *backend) {
    otel_infer_end(std::exchange(thread_context, {}).job);
    self->notify_onert(layout::kJobEnd, executor, subgraph, index, backend);
}

void subgraph_ends(Observer *self, uint16_t subgraph) {
    otel_infer_end(std::exchange(self->subgraph, OTEL_INFER_OUTERMOST));
    self->notify_onert(layout::kSubgraphEnd, subgraph);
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
    RunContext outer = thread_context;
    Graph *graph = outer.buffer == 0 ? nullptr : outer.graphs->of(executor);
    ScopedContext between_jobs({});
    if (graph == nullptr) return execute_graph[kind](executor, observers);
    if (graph->is_resized()) outer.graphs->resized = true;
    Observer observer{kVirtuals, *static_cast<const layout::Observers *>(observers), *graph, outer};
    ListOfOne observer_list(observer);
    execute_graph[kind](executor, &observer_list);
}

enum Call { kBlocking, kAsynchronous, kCalls };
int (*run_session[kCalls])(void *session);

// Python code can run another session within the claimed one's call.
template <Call kind> int run_if_claimed(void *session) {
    ScopedContext scope(thread_claim.session == session ? context_of(thread_claim) : RunContext{});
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

// Locks the handover that was left for this execution. Given null, it locks a vacant one.
Handover *reserve(void *execution) {
    for (Handover *slot = handovers; slot < handovers + kHandovers; slot++) {
        void *expected = execution;
        if (slot->execution.load() == expected && slot->execution.compare_exchange_strong(expected, slot)) return slot;
    }
    return nullptr;
}

Claim collect(void *execution) {
    Claim claim;
    if (Handover *handover = uncollected > 0 ? reserve(execution) : nullptr) {
        uncollected--;
        std::swap(claim, handover->claim);
        handover->execution = nullptr;
    }
    return claim;
}

void start_thread_with_claim(void *execution) {
    collect(execution);  // One is left over if its thread failed to start, or was lost in a fork.
    if (thread_context.graphs != nullptr) {
        if (Handover *vacant = reserve(nullptr)) {
            uncollected++;
            vacant->claim = thread_claim;
            vacant->execution = execution;
        } else {
            thread_context.graphs->incomplete = true;
        }
    }
    start_thread(execution);
}

// onert makes a pointer to a member of this address, and an odd one would mean a virtual function.
[[gnu::aligned(16)]] void execute_with_claim(void *execution) {
    if (thread_context.graphs != nullptr) return execute(execution);
    Claim claim = collect(execution);
    ScopedContext scope(context_of(claim));
    execute(execution);
    if (claim.graphs == nullptr) return;
    // This is the clock of Python's time.monotonic_ns().
    claim.graphs->ended_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Redirection {
    const char *symbol;
    void **original, *replacement;

    template <typename Function>
    Redirection(const char *name, Function *&saved, Function *wrapper)
        : symbol(name), original(reinterpret_cast<void **>(&saved)),
          replacement(reinterpret_cast<void *>(wrapper)) {}
};

}  // namespace

void swap_claim(Claim &claim) { std::swap(claim, thread_claim); }

// If it fails half way, what is in place only passes calls on, since nobody makes a claim.
void install() {
    const Redirection redirections[] = {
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
    resolve_graph_symbols();
    for (const Redirection &redirection : redirections) *redirection.original = find_symbol(redirection.symbol);
    for (const Redirection &redirection : redirections) redirect(redirection.symbol, redirection.replacement);
}
