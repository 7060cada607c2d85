// Reads the names and types of a graph's nodes from its kernels.
#include "hook.h"

namespace {

std::string text_of(GetText get, const void *kernel_info) {
    size_t size = 0;  // with the closing NUL
    if (get(kernel_info, nullptr, &size) != nullptr || size == 0) return {};
    std::string text(size, '\0');
    if (get(kernel_info, text.data(), &size) != nullptr) return {};
    text.pop_back();
    return text;
}

std::vector<Node> nodes_of(const void *state, const Layout &layout) {
    struct Kernel {
        const void *vtable, *info;
    };
    struct Kernels {
        const Kernel *const *begin, *const *end;
    };
    auto kernels = reinterpret_cast<const Kernels *>(static_cast<const char *>(state) + layout.kernels_offset);
    std::vector<Node> nodes(kernels->end - kernels->begin);
    for (size_t index = 0; index < nodes.size(); index++) {
        // A node that the optimiser removed leaves a gap.
        if (const Kernel *kernel = kernels->begin[index])
            nodes[index] = {text_of(layout.get_name, kernel->info), text_of(layout.get_type, kernel->info)};
    }
    return nodes;
}

}  // namespace

Graphs::~Graphs() {
    for (const Graph *graph = newest(), *older; graph != nullptr; graph = older) {
        older = graph->older;
        delete graph;
    }
}

const Graph *Graphs::find(const void *state, const Layout &layout) noexcept try {
    std::unique_ptr<Graph> made;
    for (const Graph *first = newest();;) {
        for (const Graph *graph = first; graph != nullptr; graph = graph->older)
            if (graph->state == state) return graph;
        if (!made) made.reset(new Graph{state, 0, nodes_of(state, layout), nullptr});
        made->older = first;
        made->first_id = first ? first->first_id + static_cast<uint32_t>(first->nodes.size()) : 0;
        if (newest_.compare_exchange_strong(first, made.get())) return made.release();
    }
} catch (const std::exception &) {
    return nullptr;
}
