// All that the hook assumes of onert's objects, beside exported names. The trial proves it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

namespace layout {

using Indexes = std::vector<uint32_t>;                       // OperandIndexSequence
using Objects = std::unordered_map<uint32_t, const void *>;  // Operands and Operations
using Observers = std::list<void *>;                         // ExecutionObservee

constexpr uint32_t kAbsent = UINT32_MAX;  // an optional input that is left out

// An Operand starts with this.
struct OperandInfo {
    std::vector<int32_t> shape;
    int32_t type;
    char rest_of_type[68];
    int32_t allocation;
};

constexpr int32_t kQuantizedUint8 = 3, kDynamicAllocation = 1;

// Slots in tables of virtual functions.
enum OperationSlot { kName = 3, kInputs = 7, kOutputs = 9 };
enum BackendSlot { kConfig = 2 };
enum ConfigSlot { kId = 2 };
enum ObserverSlot { kSubgraphBegin, kJobBegin, kJobEnd, kSubgraphEnd, kObserverSlots };

constexpr size_t kPathInSession = 0x80;  // of the std::string in an nnfw_session

template <typename Result, typename... Arguments>
Result call_virtual(const void *object, int slot, Arguments... arguments) {
    void *function = (*static_cast<void *const *const *>(object))[slot];
    return reinterpret_cast<Result (*)(const void *, Arguments...)>(function)(object, arguments...);
}

}  // namespace layout
