// Finds LaunchKernelStep's table of virtual functions by its type information, since the library
// exports no symbol for it, and replaces one slot.
#include <cstring>

#include "../../patching.h"
#include "hook.h"

namespace {

// The package's libonnxruntime.so is a second copy, which Python does not run.
constexpr char kLibrary[] = "onnxruntime_pybind11_state";
constexpr char kTypeName[] = "N11onnxruntime16LaunchKernelStepE";
// A table is: 0, type information, two destructors, Execute, ToString.
constexpr size_t kWordsFromTypeToExecute = 3;

struct Search {
    int libraries = 0;
    std::vector<uintptr_t *> slots;
    dl_phdr_info library{};
};

std::vector<uintptr_t *> words_holding(const dl_phdr_info &library, uintptr_t value) {
    std::vector<uintptr_t *> found;
    for (int number = 0; number < library.dlpi_phnum; number++) {
        const auto &segment = library.dlpi_phdr[number];
        if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
        uintptr_t start = library.dlpi_addr + segment.p_vaddr;
        auto *word = reinterpret_cast<uintptr_t *>(start - start % sizeof start) + 2;
        auto *end = reinterpret_cast<uintptr_t *>(start + segment.p_filesz) - kWordsFromTypeToExecute - 1;
        for (; word < end; word++)
            if (*word == value) found.push_back(word);
    }
    return found;
}

int search_library(dl_phdr_info *library, size_t, void *state) {
    auto &search = *static_cast<Search *>(state);
    if (std::strstr(library->dlpi_name, kLibrary) == nullptr) return 0;
    search.libraries++;
    search.library = *library;
    void *name = nullptr;
    for (int number = 0; number < library->dlpi_phnum; number++) {
        const auto &segment = library->dlpi_phdr[number];
        uintptr_t start = library->dlpi_addr + segment.p_vaddr;
        if (segment.p_type == PT_LOAD && (segment.p_flags & PF_R) && name == nullptr)
            name = memmem(reinterpret_cast<void *>(start), segment.p_filesz, kTypeName, sizeof kTypeName);
    }
    if (name == nullptr) return 0;
    // Type information has its name in its second word.
    for (uintptr_t *name_word : words_holding(*library, reinterpret_cast<uintptr_t>(name)))
        for (uintptr_t *type_word : words_holding(*library, reinterpret_cast<uintptr_t>(name_word - 1)))
            if (type_word[-1] == 0) search.slots.push_back(type_word + kWordsFromTypeToExecute);
    return 0;
}

}  // namespace

const char *replace_execute(void *replacement, std::atomic<void *> &original) {
    Search search;
    dl_iterate_phdr(search_library, &search);
    if (search.libraries != 1) return "there is not exactly one copy of its library in the process";
    if (search.slots.size() != 1) return "its library has no step that launches kernels";
    original = reinterpret_cast<void *>(*search.slots[0]);
    if (patch_word(search.library, reinterpret_cast<uintptr_t>(search.slots[0]), replacement)) return nullptr;
    original = nullptr;
    return "the system does not let its library be changed";
}
