// Turns the plugin's texts into handles, and keeps those that are being captured.
#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "collector.h"

static_assert(sizeof(Handle) == 8, "a handle holds a key in its upper half");

namespace {

constexpr std::string_view kRequestPrefix = "SyncInferenceCPU::infer::", kTypeSuffix = "::execute";
constexpr std::string_view kTypesWithBodies[] = {"TensorIterator", "Loop", "If", "LoRA", "SubModel", "MemoryInput"};
constexpr size_t kMaxTypes = 1024, kMaxTexts = 1 << 20;

std::atomic<Handle> request_count;
thread_local RequestCapture *request_capture;

struct TextRegistry {
    std::mutex lock;  // taken only while a model is being compiled
    Texts types, texts;
    std::atomic<unsigned> captures{0};
};

// Never destroyed, since OpenVINO's threads can outlive our destructors.
TextRegistry &registry = *new TextRegistry;

__attribute__((constructor)) void watch_forks() {
    pthread_atfork([] { registry.lock.lock(); }, [] { registry.lock.unlock(); }, [] { registry.lock.unlock(); });
}

bool is_type(std::string_view text) {
    return text.size() > kTypeSuffix.size() && text.substr(text.size() - kTypeSuffix.size()) == kTypeSuffix;
}

void register_text(std::string_view text) {
    if (registry.captures == 0 && !is_type(text)) return;
    std::lock_guard guard(registry.lock);
    Texts &types = registry.types;
    for (std::string_view type : kTypesWithBodies)
        if (is_type(text) && text.substr(0, text.size() - kTypeSuffix.size()) == type) has_bodies = true;
    if (is_type(text) && types.size() < kMaxTypes && !std::count(types.begin(), types.end(), text))
        types.emplace_back(text);
    if (registry.captures != 0 && registry.texts.size() < kMaxTexts) registry.texts.emplace_back(text);
}

}  // namespace

std::atomic<bool> has_bodies;

uint32_t key_of(std::string_view text) {
    return static_cast<uint32_t>(std::hash<std::string_view>()(text)) & ~1u;
}

Handle make_handle(const char *c_string) noexcept {
    std::string_view text = c_string == nullptr ? "" : c_string;
    bool is_request = text.substr(0, kRequestPrefix.size()) == kRequestPrefix;
    Handle handle = is_request ? ++request_count << 1 | 1 : Handle{key_of(text)} << 32 | 2;
    try {
        if (!is_request) register_text(text);
        else if (request_capture != nullptr) request_capture->handles.push_back(handle);
    } catch (const std::exception &) {  // The node or the request then counts as unknown.
    }
    return handle;
}

Texts node_types() {
    std::lock_guard guard(registry.lock);
    return registry.types;
}

RequestCapture::RequestCapture() : outer(request_capture) { request_capture = this; }

RequestCapture::~RequestCapture() { request_capture = outer; }

TextCapture::TextCapture() {
    std::lock_guard guard(registry.lock);
    registry.captures++;
    first = registry.texts.size();
}

TextCapture::~TextCapture() {
    std::lock_guard guard(registry.lock);
    if (--registry.captures == 0) Texts().swap(registry.texts);
}

Texts TextCapture::texts() const {
    std::lock_guard guard(registry.lock);
    return Texts(registry.texts.begin() + static_cast<ptrdiff_t>(first), registry.texts.end());
}
