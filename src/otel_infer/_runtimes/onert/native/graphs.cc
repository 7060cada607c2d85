// Copies what describes each job from onert's own graph, the first time that the graph runs.
#include <algorithm>

#include "hook.h"
#include "layout.h"

namespace {

using layout::call_virtual;
using layout::Indexes;
using layout::Objects;
using layout::OperandInfo;

const void *(*graph_of)(const void *executor);
const OperandInfo *(*current_input)(const void *executor, uint32_t index);
const Objects *(*operations_of)(const void *graph);
const Objects *(*operands_of)(const void *graph);
const Indexes *(*inputs_of)(const void *graph);
size_t (*bytes_of)(const OperandInfo *);

template <typename Function> void resolve(Function *&function, const char *symbol) {
    function = reinterpret_cast<Function *>(find_symbol(symbol));
}

const OperandInfo &operand(const void *graph, uint32_t index) {
    return *static_cast<const OperandInfo *>(operands_of(graph)->at(index));
}

// The size and the quantization are by the rules of onert's scheduler, which looks them up.
void read_node(Node &node, const void *graph, const void *operation) {
    node.type = call_virtual<std::string>(operation, layout::kName);
    for (auto side : {layout::kInputs, layout::kOutputs}) {
        for (uint32_t index : *call_virtual<const Indexes *>(operation, side)) {
            if (index == layout::kAbsent) continue;
            const OperandInfo &info = operand(graph, index);
            (side == layout::kInputs ? node.inputs : node.outputs).push_back(info.shape);
            node.quantized |= side == layout::kInputs && info.type == layout::kQuantizedUint8;
            node.is_static &= info.allocation != layout::kDynamicAllocation;
            try {
                node.size += bytes_of(&info);
            } catch (const std::exception &) {
                node.is_static = false;  // A dimension is left free.
            }
        }
    }
}

std::unique_ptr<Graph> read_graph(const void *executor) {
    auto copy = std::make_unique<Graph>();
    const void *graph = graph_of(copy->executor = executor);
    for (uint32_t index : *inputs_of(graph)) copy->inputs.push_back(operand(graph, index).shape);
    size_t count = 0;
    for (const auto &entry : *operations_of(graph)) count = std::max(count, entry.first + size_t{1});
    copy->nodes = std::vector<Node>(count);
    for (const auto &[index, operation] : *operations_of(graph)) read_node(copy->nodes[index], graph, operation);
    return copy;
}

}  // namespace

void resolve_graph_symbols() {
    resolve(graph_of, "_ZNK5onert4exec12ExecutorBase5graphEv");
    resolve(current_input, "_ZNK5onert4exec12ExecutorBase9inputInfoEj");
    resolve(operations_of, "_ZNK5onert2ir5Graph10operationsEv");
    resolve(operands_of, "_ZNK5onert2ir5Graph8operandsEv");
    resolve(inputs_of, "_ZNK5onert2ir5Graph9getInputsEv");
    resolve(bytes_of, "_ZNK5onert2ir11OperandInfo10total_sizeEv");
}

void Node::read_backend(const void *onert_backend) noexcept try {
    auto config = call_virtual<std::shared_ptr<void>>(onert_backend, layout::kConfig);
    backend = call_virtual<std::string>(config.get(), layout::kId);
    has_backend.store(true, std::memory_order_release);
} catch (const std::exception &) {
    // There was no memory. The job's next run tries again.
}

bool Graph::is_resized() const {
    for (uint32_t index = 0; index < inputs.size(); index++)
        if (current_input(executor, index)->shape != inputs[index]) return true;
    return false;
}

GraphList::~GraphList() {
    for (Graph *graph = newest(), *older; graph != nullptr; graph = older) {
        older = graph->older;
        delete graph;
    }
}

// onert locks an executor while it runs, so no two threads add the same graph.
Graph *GraphList::of(const void *executor) noexcept try {
    for (Graph *graph = newest(); graph != nullptr; graph = graph->older)
        if (graph->executor == executor) return graph;
    Graph *graph = read_graph(executor).release();
    graph->first_id = ids_.fetch_add(graph->nodes.size() + 1);
    graph->older = newest();
    while (!newest_.compare_exchange_weak(graph->older, graph)) {
    }
    return graph;
} catch (const std::exception &) {
    incomplete = true;
    return nullptr;
}
