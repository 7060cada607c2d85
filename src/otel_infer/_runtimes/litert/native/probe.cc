// Times each node, by putting a wrapper in place of its kernel.
#include "probe.h"

#include <algorithm>
#include <array>
#include <functional>
#include <new>
#include <utility>

using namespace litert;

thread_local Recording recording;

const Tensor *tensor_at(const Context *context, int index)
{
    return index >= 0 && size_t(index) < context->tensor_count ? &context->tensors[index] : nullptr;
}

uint64_t hash_of_shape(const Tensor &tensor)
{
    uint64_t hash = hash_combine(1, tensor.bytes);
    if (tensor.shape && tensor.allocation_type != IN_MODEL_FILE)
        for (int length : *tensor.shape)
            hash = hash_combine(hash, uint64_t(length));
    return hash;
}

uint64_t hash_of_shapes(const Context *context, const Node &node)
{
    uint64_t hash = 1;
    for (const Ints *indexes : {node.inputs, node.outputs})
        for (int index : *indexes)
            if (const Tensor *tensor = tensor_at(context, index))
                hash = hash_combine(hash, hash_of_shape(*tensor));
    return hash == SHAPES_VARIED ? 1 : hash;
}

namespace {

// Times a job while it lives, so that an exception from the kernel fails the job.
struct OpenJob {
    otel_infer_mark outer, mark;
    Status status = !OK;

    explicit OpenJob(uint32_t id)
        : outer(recording.parent), mark(otel_infer_begin(recording.buffer, id, outer))
    {
        recording.parent = mark;
    }

    ~OpenJob()
    {
        status == OK ? otel_infer_end(mark) : otel_infer_fail(mark);
        recording.parent = outer;
    }
};

__attribute__((noinline)) Status timed_invoke(Context *context, Node *node, Kernel kernel)
{
    const Recording run = recording;
    if (!run.buffer)
        return kernel(context, node);
    auto position = run.probe->graph_indexes.find(context);
    if (position == run.probe->graph_indexes.end()) // Another interpreter is running within this one's run.
        return kernel(context, node);
    Graph &graph = run.probe->graphs[position->second];
    size_t index = (uintptr_t(node) - graph.first_node) / graph.node_stride;
    if (index >= graph.seen_shapes.size())
        return kernel(context, node);

    Status status;
    {
        OpenJob job(graph.first_id + uint32_t(index));
        status = job.status = kernel(context, node);
    }
    SeenShapes &seen = graph.seen_shapes[index];
    if (run.parent == OTEL_INFER_OUTERMOST) {
        seen = {};
    } else {
        uint64_t shapes = hash_of_shapes(context, *node);
        seen = {run.buffer, seen.run == run.buffer && seen.shapes != shapes ? SHAPES_VARIED : shapes};
    }
    return status;
}

// Each kernel has a wrapper of its own for good, so a wrapped node depends on nothing that can be
// freed. LiteRT has about 300 kernels, however many models are loaded.
constexpr size_t MAX_KERNELS = 512;
Kernel kernels[MAX_KERNELS];
size_t kernel_count;

template <size_t N> Status wrapper(Context *context, Node *node)
{
    return timed_invoke(context, node, kernels[N]);
}

template <size_t... N> constexpr std::array<Kernel, sizeof...(N)> wrappers_for(std::index_sequence<N...>)
{
    return {wrapper<N>...};
}

constexpr auto wrappers = wrappers_for(std::make_index_sequence<MAX_KERNELS>());

bool is_wrapper(Kernel kernel)
{
    // No other library's code can lie between two functions of this one.
    static const auto ends = std::minmax_element(wrappers.begin(), wrappers.end(), std::less<Kernel>());
    return uintptr_t(*ends.first) <= uintptr_t(kernel) && uintptr_t(kernel) <= uintptr_t(*ends.second);
}

bool wrap(Registration &registration)
{
    Kernel kernel = registration.invoke;
    if (!kernel) // It uses LiteRT's opaque interface, and is called some other way.
        return false;
    if (is_wrapper(kernel))
        return true;
    size_t position = size_t(std::find(kernels, kernels + kernel_count, kernel) - kernels);
    if (position == MAX_KERNELS)
        return false;
    if (position == kernel_count)
        kernels[kernel_count++] = kernel;
    __atomic_store_n(&registration.invoke, wrappers[position], __ATOMIC_RELEASE);
    return true;
}

bool wrap_graph(Graph &graph)
{
    const Ints *plan;
    Node *first, *node;
    Registration *registration;
    if (graph.get_plan(graph.context, &plan) != OK)
        return false;
    if (!plan->size)
        return true;
    if (graph.get_node(graph.context, 0, &first, &registration) != OK)
        return false;
    graph.first_node = uintptr_t(first); // The nodes move as a delegate adds its own.
    for (int index : *plan) {
        if (size_t(index) >= graph.seen_shapes.size()
            || graph.get_node(graph.context, index, &node, &registration) != OK || !wrap(*registration))
            return false;
        if (index)
            graph.node_stride = (uintptr_t(node) - uintptr_t(first)) / size_t(index);
    }
    return true;
}

void add_graph(Probe &probe, Context *context)
{
    const Ints *plan;
    if (context->get_plan(context, &plan) != OK) {
        probe.is_reliable = false;
        return;
    }
    const Graph *last = probe.graphs.empty() ? nullptr : &probe.graphs.back();
    uint32_t first_id = last ? last->first_id + uint32_t(last->seen_shapes.size()) : 1;
    Graph graph{context, context->get_plan, context->get_node, first_id, {}, {}};
    for (size_t index = 0; index < context->tensor_count; index++)
        graph.shapes_in_file.push_back(hash_of_shape(context->tensors[index]));
    graph.seen_shapes.resize(2 * size_t(plan->size)); // Each partition replaces at least one node.
    probe.graphs.push_back(std::move(graph));
    probe.graph_indexes[context] = probe.graphs.size() - 1;
}

// LiteRT calls it for each subgraph. It never fails, since LiteRT would then drop every other delegate too.
Status prepare(Context *context, Delegate *delegate)
{
    Probe &probe = *static_cast<Probe *>(delegate->owner);
    try {
        // A resize can make LiteRT apply its delegates again.
        if (probe.is_reliable && !probe.graph_indexes.count(context))
            add_graph(probe, context);
    } catch (const std::bad_alloc &) {
        probe.is_reliable = false;
    }
    return OK;
}

} // namespace

Probe::Probe()
{
    delegate.owner = this;
    delegate.prepare = prepare;
    delegate.flags = ALLOWS_DYNAMIC_TENSORS; // Otherwise LiteRT would freeze the graph's shapes.
}

bool wrap_kernels(Probe &probe)
{
    return probe.is_reliable && std::all_of(probe.graphs.begin(), probe.graphs.end(), wrap_graph);
}
