// Changes one word of a loaded library, such as a slot of a table that the loader has protected.
#pragma once
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

// Stores the value at the address `word`. Returns false if the system forbids it.
inline bool patch_word(const dl_phdr_info &library, uintptr_t word, void *value) {
    uintptr_t size = sysconf(_SC_PAGESIZE), page = word / size * size;
    bool is_protected = false;
    for (int number = 0; number < library.dlpi_phnum; number++) {
        const auto &segment = library.dlpi_phdr[number];
        uintptr_t start = library.dlpi_addr + segment.p_vaddr;
        // The loader protects only the pages that end within the segment.
        is_protected |= segment.p_type == PT_GNU_RELRO && start < page + size && page + size <= start + segment.p_memsz;
    }
    if (is_protected && mprotect(reinterpret_cast<void *>(page), size, PROT_READ | PROT_WRITE) != 0) return false;
    __atomic_store_n(reinterpret_cast<void **>(word), value, __ATOMIC_SEQ_CST);
    if (is_protected) mprotect(reinterpret_cast<void *>(page), size, PROT_READ);
    return true;
}
