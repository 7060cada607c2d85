// Turns the plugin's texts into handles, and keeps those that somebody is listening for.
#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "collector.h"

static_assert(sizeof(Handle) == 8, "a handle holds a key in its upper half");

namespace {

constexpr std::string_view kRequestPrefix = "SyncInferenceCPU::infer::", kTypeSuffix = "::execute";
constexpr size_t kMostTypes = 1024, kMostTexts = 1 << 20;

std::atomic<Handle> requests;
thread_local RequestsMade *requests_made;

struct Kept {
    std::mutex lock;  // taken only while a model is being compiled
    Texts types, texts;
    std::atomic<unsigned> listeners{0};
};

// Never destroyed, since OpenVINO's threads can outlive our destructors.
Kept &kept = *new Kept;

__attribute__((constructor)) void watch_forks() {
    pthread_atfork([] { kept.lock.lock(); }, [] { kept.lock.unlock(); }, [] { kept.lock.unlock(); });
}

bool is_type(std::string_view text) {
    return text.size() > kTypeSuffix.size() && text.substr(text.size() - kTypeSuffix.size()) == kTypeSuffix;
}

void keep(std::string_view text) {
    if (kept.listeners == 0 && !is_type(text)) return;
    std::lock_guard guard(kept.lock);
    Texts &types = kept.types;
    if (is_type(text) && types.size() < kMostTypes && !std::count(types.begin(), types.end(), text))
        types.emplace_back(text);
    if (kept.listeners != 0 && kept.texts.size() < kMostTexts) kept.texts.emplace_back(text);
}

}  // namespace

uint32_t key_of(std::string_view text) {
    return static_cast<uint32_t>(std::hash<std::string_view>()(text)) & ~1u;
}

Handle make_handle(const char *given) noexcept {
    std::string_view text = given == nullptr ? "" : given;
    bool is_request = text.substr(0, kRequestPrefix.size()) == kRequestPrefix;
    Handle handle = is_request ? ++requests << 1 | 1 : Handle{key_of(text)} << 32 | 2;
    try {
        if (!is_request) keep(text);
        else if (requests_made != nullptr) requests_made->handles.push_back(handle);
    } catch (const std::exception &) {  // The node or the request then counts as unknown.
    }
    return handle;
}

Texts node_types() {
    std::lock_guard guard(kept.lock);
    return kept.types;
}

RequestsMade::RequestsMade() : outer(requests_made) { requests_made = this; }

RequestsMade::~RequestsMade() { requests_made = outer; }

TextsMade::TextsMade() {
    std::lock_guard guard(kept.lock);
    kept.listeners++;
    first = kept.texts.size();
}

TextsMade::~TextsMade() {
    std::lock_guard guard(kept.lock);
    if (--kept.listeners == 0) Texts().swap(kept.texts);
}

Texts TextsMade::so_far() const {
    std::lock_guard guard(kept.lock);
    return Texts(kept.texts.begin() + static_cast<ptrdiff_t>(first), kept.texts.end());
}
