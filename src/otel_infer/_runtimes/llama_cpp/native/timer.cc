#include "timer.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <string_view>

#include "clock.h"

namespace {

using ggml::Tensor;
constexpr int kNoLayer = -1, kSameLayer = -2;
constexpr int64_t kView = -1;  // in place of a start, since a view is no job
constexpr char kCpu[] = "CPU", kBlas[] = "BLAS";

enum class Kind : char { kUnknown, kView, kNorm, kMul, kOther };

Kind kind_of(const Tensor *node) {
    static Kind kinds[256];  // Threads that race write the same value.
    if (node->op >= std::size(kinds)) return Kind::kOther;
    if (kinds[node->op] == Kind::kUnknown) {
        std::string_view op = library.op_name(node->op);
        bool is_view = op == "NONE" || op == "VIEW" || op == "RESHAPE" || op == "PERMUTE" || op == "TRANSPOSE";
        kinds[node->op] = is_view ? Kind::kView : op == "RMS_NORM" ? Kind::kNorm : op == "MUL" ? Kind::kMul : Kind::kOther;
    }
    return kinds[node->op];
}

// A layer's nodes are named as in "Qcur-3". Those that ggml named, as in "node_17", could be anywhere.
int layer_of(std::string_view name) {
    std::string_view stem = name.substr(0, name.find(" ("));
    size_t dash = stem.rfind('-');
    int layer = 0;
    if (dash != stem.npos && std::from_chars(stem.begin() + dash + 1, stem.end(), layer).ec == std::errc()) return layer;
    return stem.empty() || stem.size() < name.size() || stem.rfind("node_", 0) == 0 ? kSameLayer : kNoLayer;
}

uint32_t register_job(const char *name, const char *backend, const char *type) {
    otel_infer_operation operation{type, OTEL_INFER_SIZE_UNKNOWN, 0};
    return otel_infer_register(name, backend, &operation, 1);
}

template <class Function> ggml::Callback<Function> &callback_in(void *context, Py_ssize_t offset) {
    return *reinterpret_cast<ggml::Callback<Function> *>(static_cast<char *>(context) + offset);
}

}  // namespace

void NodeTimer::attach(void *context, otel_infer_buffer buffer, bool with_shapes) {
    problem.clear();
    if (callback_in<ggml::EvalCallback>(context, layout.eval_callback).function != nullptr) {
        problem = "the application has set its own cb_eval";
        return;
    }
    // An eval callback would make the scheduler wait for a device after each part of the graph.
    void *scheduler = library.scheduler_of(context);
    for (int index = 0; index < library.backend_count(scheduler); index++) {
        void *backend = library.backend_at(scheduler, index);
        std::string_view name = library.backend_name(backend);
        if (name == kCpu) {
            cpu_ = backend;
        } else if (name != kBlas) {
            problem.append("its nodes may run on ").append(name).append(", where they cannot be timed");
            return;
        }
    }
    context_ = context, buffer_ = buffer, with_shapes_ = with_shapes;
    listed_.clear(), starts_.clear();
    next_ = job_count_ = 0, layer_ = kNoLayer, layer_mark_ = OTEL_INFER_OUTERMOST;
    is_on_cpu_ = true, is_lost_ = false;
    their_abort_ = callback_in<ggml::AbortCallback>(context, layout.abort_callback);
    library.set_abort_callback(context, on_abort, this);
    set_eval_callback({on_eval, this});
}

void NodeTimer::detach() {
    if (context_ == nullptr) return;
    set_eval_callback({});
    if (callback_in<ggml::AbortCallback>(context_, layout.abort_callback).function == on_abort)
        library.set_abort_callback(context_, their_abort_.function, their_abort_.data);
    context_ = nullptr;
    otel_infer_end_at(layer_mark_, part_end_ns_);
    if (is_lost_ || !starts_.empty()) problem = "llama.cpp did not run as many nodes as its graph predicts";
}

// The context hands its callback to the scheduler only when it builds a graph, not when it reuses one.
void NodeTimer::set_eval_callback(ggml::Callback<ggml::EvalCallback> callback) {
    callback_in<ggml::EvalCallback>(context_, layout.eval_callback) = callback;
    library.set_eval_callback(library.scheduler_of(context_), callback.function, callback.data);
}

bool NodeTimer::on_eval(const Tensor *node, bool ask, void *data) {
    auto &timer = *static_cast<NodeTimer *>(data);
    if (!ask) return timer.advance(), true;
    try {
        return !timer.is_lost_ && timer.list(node);
    } catch (const std::bad_alloc &) {
        return timer.is_lost_ = true, false;
    }
}

bool NodeTimer::on_abort(void *data) {
    auto &timer = *static_cast<NodeTimer *>(data);
    timer.advance();
    return timer.their_abort_.function != nullptr && timer.their_abort_.function(timer.their_abort_.data);
}

// Returns whether the scheduler must report the node's end, since its backend will not.
bool NodeTimer::list(const Tensor *node) {
    Kind kind = kind_of(node);
    bool is_view = kind == Kind::kView;
    if (!is_view) {  // A view stays in the part of the node before it.
        void *scheduler = library.scheduler_of(context_);
        is_on_cpu_ = library.split_count(scheduler) == 1 || library.backend_of(scheduler, node) == cpu_;
    }
    if ((is_view && !(is_on_cpu_ && layout.views_are_run)) || (layout.compute_flag & ~node->flags)) return false;
    if ((is_lost_ = next_ != 0 || (!is_on_cpu_ && !starts_.empty()))) return false;
    if (is_view) return starts_.push_back(kView), false;
    if (layout.fuses_norms && kind == Kind::kMul && !starts_.empty() && starts_.back() != kView) {
        const Tensor *last = listed_.back().node;
        if (kind_of(last) == Kind::kNorm && (node->sources[0] == last || node->sources[1] == last))
            return listed_.back().fused = node, false;
    }
    const KnownJob &job = job_of(node, is_on_cpu_ ? kCpu : kBlas);
    listed_.push_back({node, nullptr, job.id, job.layer_id, job.layer});
    starts_.push_back(listed_.size() == 1 ? now_ns() : 0);  // Nothing is called as a part begins.
    return !is_on_cpu_;
}

// A job lasts through the views after it, since its threads are waited for only after this call.
void NodeTimer::advance() {
    if (is_lost_ |= starts_.empty(); is_lost_) return;
    if (++next_ < starts_.size()) {
        if (starts_[next_] == 0) starts_[next_] = now_ns();
        return;
    }
    part_end_ns_ = now_ns();
    otel_infer_mark mark = 0;
    const Listed *work = listed_.data();
    for (int64_t start_ns : starts_) {
        if (start_ns == kView) continue;
        otel_infer_end_at(mark, start_ns);
        mark = begin(*work, start_ns);
        if (with_shapes_) write_note(*work, mark);
        work++;
    }
    otel_infer_end_at(mark, part_end_ns_);
    listed_.clear(), starts_.clear(), next_ = 0;
}

const NodeTimer::KnownJob &NodeTimer::job_of(const Tensor *node, const char *backend) {
    if (job_count_ == known_.size()) known_.emplace_back();
    KnownJob &job = known_[job_count_++];
    const char *name = library.name_of(node), *operation = library.operation_of(node);
    if (job.operation != operation || job.backend != backend || std::strcmp(job.name.c_str(), name) != 0) {
        int layer = layer_of(name);
        uint32_t layer_id = layer < 0 ? 0 : register_job(("layer " + std::to_string(layer)).c_str(), kCpu, "Layer");
        job = {name, operation, backend, register_job(name, backend, operation), layer_id, layer};
    }
    return job;
}

otel_infer_mark NodeTimer::begin(const Listed &work, int64_t start_ns) {
    if (work.layer != kSameLayer && work.layer != layer_) {
        otel_infer_end_at(layer_mark_, start_ns);
        layer_ = work.layer, layer_mark_ = OTEL_INFER_OUTERMOST;
        if (layer_ >= 0) layer_mark_ = otel_infer_begin_at(buffer_, work.layer_id, OTEL_INFER_OUTERMOST, start_ns);
    }
    return otel_infer_begin_at(buffer_, work.id, layer_mark_, start_ns);
}

void NodeTimer::write_note(const Listed &work, otel_infer_mark mark) {
    Note note;
    note.job = work.id, note.is_fused = work.fused != nullptr;
    size_t count = 0;
    auto add = [&](const Tensor *tensor) {
        note.tensors[count].type = tensor->type;
        std::copy_n(tensor->lengths, ggml::kDimensions, note.tensors[count++].lengths);
    };
    add(work.node);
    for (const Tensor *source : work.node->sources)
        if (source != nullptr) add(source);
    if (work.fused != nullptr) add(work.fused->sources[work.fused->sources[0] == work.node]);
    otel_infer_note(buffer_, mark, &note, offsetof(Note, tensors) + count * sizeof(Note::Tensor));
}
