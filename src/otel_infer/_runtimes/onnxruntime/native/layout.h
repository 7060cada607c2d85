// Every private structure of ONNX Runtime's that the hook reads. The trial proves them all.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

// The offsets that differ between versions. layout.py finds them.
struct Offsets {
    size_t session;      // of the InferenceSession, in the object that Python binds
    size_t state;        // of the main graph's SessionState, in that
    size_t kernels;      // of their Vector, in a SessionState
    size_t definitions;  // in a Node
    size_t provider;     // of its name, in a Node
    size_t declared;     // of its TypeProto, in a NodeArg, or 0 if that cannot be read
    size_t dimensions;   // of their array, in a TensorShapeProto. Newer protobufs set its lowest bit.
    size_t rank;         // likewise
};

template <class Member> const Member &member(const void *owner, size_t offset) {
    return *reinterpret_cast<const Member *>(static_cast<const char *>(owner) + offset);
}

template <class Item> struct Vector {
    const Item *first, *last, *capacity_end;
    size_t size() const { return last - first; }
};

// absl::InlinedVector. `tagged` is twice the size, plus one if the items are on the heap.
template <class Item> struct InlinedVector {
    size_t tagged;
    union {
        const Item *heap;
        char inline_storage[48];
    };
    size_t size() const { return tagged >> 1; }
    const Item &operator[](size_t at) const {
        return (tagged & 1 ? heap : reinterpret_cast<const Item *>(inline_storage))[at];
    }
};

struct String {
    const char *text;
    size_t size;
    char inline_storage[16];
};

struct Node {
    size_t index;
    String name, type;
};

struct Definitions {
    Vector<void *> inputs;
    Vector<int> arguments;
    Vector<void *> outputs, implicit_inputs;
};

// The protobuf messages in which a graph declares a value's type.
struct DimensionProto {
    static constexpr uint32_t kFixed = 1;
    const void *header[4];
    int64_t length;
    uint32_t kind;
};

struct TensorTypeProto {
    const void *header[3];
    const void *shape;
    int32_t element;
};

struct TypeProto {
    static constexpr uint32_t kTensor = 1;
    const void *header[4];
    const TensorTypeProto *tensor;
    uint32_t kind;
};

struct KernelInfo {
    const void *context;
    const Node *node;
};

struct Kernel {
    const void *vtable;
    const KernelInfo *info;
};

struct DataType {
    static constexpr int kTensor = 2;
    const void *vtable;
    int kind;
    size_t size;
    int32_t element;  // ONNX's number, only in the type of a tensor's elements
};

struct Tensor {
    const void *data, *allocator[2];
    size_t rank;
    const int64_t *dimensions;
    int64_t small_dimensions[5];
    const void *large_dimensions;
    const DataType *element_type;
};

struct Value {
    const Tensor *tensor;  // only if `type` says so
    const void *owner;
    const DataType *type;
};

// From `offsets[node - first_node]` on, `slots` has the node's inputs, implicit inputs and outputs.
// Each is an index into the frame's values, or -1.
struct NodeIndex {
    InlinedVector<int> slots;
    size_t first_node;
    InlinedVector<int> offsets;
};

// A StreamExecutionContext, with the start of its frame.
struct Context {
    const void *state, *frame_vtable;
    const NodeIndex *index;
    InlinedVector<Value> values;
};

struct Step {
    const void *vtable;
    size_t node_index;
};

// The destructor makes the compiler return it through a hidden pointer, as ONNX Runtime's is.
struct Status {
    void *state;
    ~Status() {}
};

using Execute = Status (*)(Step *, Context *, size_t stream, void *scope, const bool *terminate, bool *continue_flag);

}  // namespace ort
