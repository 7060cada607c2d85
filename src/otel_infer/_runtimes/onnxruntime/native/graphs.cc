// Reads the names, types and providers of a graph's nodes from its kernels.
#include "hook.h"

namespace {

std::string copy_of(const ort::String &text) { return {text.text, text.size}; }

std::unique_ptr<Graph> read_graph(const void *state, const ort::Offsets &offsets) {
    auto &kernels = ort::member<ort::Vector<const ort::Kernel *>>(state, offsets.kernels);
    std::unique_ptr<Graph> graph(new Graph{state, 0, {}, {}, nullptr});
    graph->nodes.resize(kernels.size());
    graph->arities.resize(kernels.size());
    for (size_t index = 0; index < kernels.size(); index++) {
        if (kernels.first[index] == nullptr) continue;  // The optimiser removed it.
        const ort::Node *node = kernels.first[index]->info->node;
        auto &definitions = ort::member<ort::Definitions>(node, offsets.definitions);
        graph->nodes[index] = {copy_of(node->name), copy_of(node->type),
                               copy_of(ort::member<ort::String>(node, offsets.provider))};
        graph->arities[index] = {uint32_t(definitions.inputs.size()), uint32_t(definitions.implicit_inputs.size()),
                                 uint32_t(definitions.outputs.size())};
    }
    return graph;
}

}  // namespace

Graphs::~Graphs() {
    for (const Graph *graph = newest(), *older; graph != nullptr; graph = older) {
        older = graph->older;
        delete graph;
    }
}

const Graph *Graphs::find(const void *state, const ort::Offsets &offsets) noexcept try {
    std::unique_ptr<Graph> added;
    for (const Graph *first = newest();;) {
        for (const Graph *graph = first, *retired = retired_; graph && graph != retired; graph = graph->older)
            if (graph->state == state) return graph;
        if (!added) added = read_graph(state, offsets);
        added->older = first;
        added->first_id = first ? first->first_id + static_cast<uint32_t>(first->nodes.size()) : 0;
        if (newest_.compare_exchange_strong(first, added.get())) return added.release();
    }
} catch (const std::exception &) {
    return nullptr;
}
