// Reads the names, types, providers and weights' shapes of a graph's nodes from its kernels.
#include "hook.h"

namespace {

std::string copy_of(const ort::String &text) { return {text.text, text.size}; }

bool may_pack_weights(const std::string &type) {
    for (const char *word : {"MatMul", "Gemm", "Conv", "Attention"})
        if (type.find(word) != std::string::npos) return true;
    return false;
}

std::string fixed_shape(const ort::TypeProto &type, const ort::Offsets &offsets) {
    if (type.kind != ort::TypeProto::kTensor || type.tensor->shape == nullptr) return "";
    int32_t rank = ort::member<int32_t>(type.tensor->shape, offsets.rank);
    if (rank < 2) return "";  // Newer protobufs hold a single item with no array.
    uintptr_t array = ort::member<uintptr_t>(type.tensor->shape, offsets.dimensions) & ~uintptr_t{1};
    auto *dimensions = reinterpret_cast<const ort::DimensionProto *const *>(array) + 1;  // past its counts
    std::string text = element_name(type.tensor->element);
    for (int32_t axis = 0; axis < rank; axis++) {
        if (dimensions[axis]->kind != ort::DimensionProto::kFixed) return "";
        text.append(axis ? "," : "[").append(std::to_string(dimensions[axis]->length));
    }
    return text + "]";
}

// A weight that its kernel has packed is gone from the frame, and only the graph still has its shape.
std::vector<std::string> declared_inputs(const ort::Definitions &definitions, const ort::Offsets &offsets) {
    std::vector<std::string> texts;
    for (size_t index = 0; index < definitions.inputs.size(); index++)
        if (auto *type = ort::member<const ort::TypeProto *>(definitions.inputs.first[index], offsets.declared))
            texts.push_back(fixed_shape(*type, offsets));
    return texts;
}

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
                               copy_of(ort::member<ort::String>(node, offsets.provider)), {}};
        if (offsets.declared && may_pack_weights(graph->nodes[index].type))
            graph->nodes[index].declared = declared_inputs(definitions, offsets);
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
