// Finds and redirects functions in onert's libraries.
//
// They export every symbol, and call even their own through relocated words. So changing those
// words reaches sessions that already exist, whatever the order of the imports.
#include <dlfcn.h>

#include <cstring>
#include <stdexcept>

#include "../../patching.h"
#include "hook.h"

namespace {

constexpr char kApi[] = "libonert.so", kCore[] = "libonert_core.so";

struct Library {
    dl_phdr_info loaded;
    uintptr_t base;
    std::string path;
    const Elf64_Dyn *dynamic = nullptr;

    uintptr_t number(Elf64_Sxword tag) const {
        for (const Elf64_Dyn *entry = dynamic; entry != nullptr && entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag) return entry->d_un.d_val;
        return 0;
    }

    // glibc has already added the base, and other loaders have not.
    template <typename T> const T *table(Elf64_Sxword tag) const {
        uintptr_t address = number(tag);
        return reinterpret_cast<const T *>(address < base ? base + address : address);
    }
};

std::vector<Library> libraries() {
    std::vector<dl_phdr_info> loaded;
    loaded.reserve(8);  // Nothing may throw while the loader holds its lock.
    dl_iterate_phdr(
        [](dl_phdr_info *info, size_t, void *state) {
            auto &found = *static_cast<std::vector<dl_phdr_info> *>(state);
            const char *slash = std::strrchr(info->dlpi_name, '/');
            bool is_onert_library = slash && (!std::strcmp(slash + 1, kApi) || !std::strcmp(slash + 1, kCore));
            if (is_onert_library && found.size() < found.capacity()) found.push_back(*info);
            return 0;
        },
        &loaded);
    if (loaded.size() != 2) throw std::runtime_error("there is not exactly one copy of its libraries in the process");

    std::vector<Library> found;
    for (const dl_phdr_info &info : loaded) {
        Library library{info, info.dlpi_addr, info.dlpi_name};
        for (int number = 0; number < info.dlpi_phnum; number++) {
            const auto &segment = info.dlpi_phdr[number];
            uintptr_t start = info.dlpi_addr + segment.p_vaddr;
            if (segment.p_type == PT_DYNAMIC) library.dynamic = reinterpret_cast<const Elf64_Dyn *>(start);
        }
        found.push_back(library);
    }
    return found;
}

int redirect_in(const Library &library, Elf64_Sxword table, Elf64_Sxword bytes, const char *symbol, void *replacement) {
    const auto *symbols = library.table<Elf64_Sym>(DT_SYMTAB);
    const auto *names = library.table<char>(DT_STRTAB);
    const auto *relocations = library.table<Elf64_Rela>(table);
    int changed = 0;
    for (size_t at = 0, count = library.number(bytes) / sizeof *relocations; at < count; at++) {
        const Elf64_Rela &entry = relocations[at];
        if (entry.r_addend != 0 || std::strcmp(names + symbols[ELF64_R_SYM(entry.r_info)].st_name, symbol)) continue;
        if (!patch_word(library.loaded, library.base + entry.r_offset, replacement))
            throw std::runtime_error("the system does not let its library be changed");
        changed++;
    }
    return changed;
}

}  // namespace

void *find_symbol(const char *symbol) {
    for (const Library &library : libraries()) {
        // Never closed, since the hook keeps addresses in it.
        void *handle = dlopen(library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
        if (void *found = handle == nullptr ? nullptr : dlsym(handle, symbol)) return found;
    }
    throw std::runtime_error(std::string("its libraries have no ") + symbol);
}

void redirect(const char *symbol, void *replacement) {
    int changed = 0;
    for (const Library &library : libraries()) {
        changed += redirect_in(library, DT_RELA, DT_RELASZ, symbol, replacement);
        changed += redirect_in(library, DT_JMPREL, DT_PLTRELSZ, symbol, replacement);
    }
    if (changed == 0) throw std::runtime_error(std::string("its libraries do not import ") + symbol);
}
