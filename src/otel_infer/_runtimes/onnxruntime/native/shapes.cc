// Notes the types and shapes of a node's tensors as it runs, and turns such a note into text.
//
// A note is a list of varints: the node's id, the inputs, 0, and the outputs. A tensor is its
// element type, its rank and its dimensions.
#include <iterator>

#include "hook.h"

namespace {

struct ElementType {
    const char *name;  // as in ONNX Runtime's profile
    uint64_t bits;
};

// By ONNX's numbers.
constexpr ElementType kElementTypes[] = {
    {"unknown", 0},      {"float", 32},         {"uint8", 8},       {"int8", 8},           {"uint16", 16},
    {"int16", 16},       {"int32", 32},         {"int64", 64},      {"string", 256},       {"bool", 8},
    {"float16", 16},     {"double", 64},        {"uint32", 32},     {"uint64", 64},        {"complex64", 64},
    {"complex128", 128}, {"bfloat16", 16},      {"Float8E4M3FN", 8}, {"Float8E4M3FNUZ", 8}, {"Float8E5M2", 8},
    {"Float8E5M2FNUZ", 8}, {"UInt4x2", 4},      {"Int4x2", 4},      {"Float4E2M1", 4},     {"Float8E8M0", 8},
    {"UInt2x4", 2},      {"Int2x4", 2},
};

uint64_t read_varint(const unsigned char *&at, const unsigned char *end) {
    uint64_t number = 0;
    for (int shift = 0; at < end && shift < 64; shift += 7) {
        number |= uint64_t(*at & 127) << shift;
        if (*at++ < 128) break;
    }
    return number;
}

}  // namespace

const char *element_name(uint64_t type) { return kElementTypes[type < std::size(kElementTypes) ? type : 0].name; }

// A note that outgrows its room goes on being counted.
void ShapeNote::write_varint(uint64_t number) {
    size_t size = size_;  // Writing a byte would make the compiler read the member again.
    do {
        if (size < sizeof bytes_) bytes_[size] = (number & 127) | (number > 127) << 7;
        size++;
    } while (number >>= 7);
    size_ = size;
}

void ShapeNote::begin(uint32_t id) { write_varint(id); }

void ShapeNote::end_inputs() { write_varint(0); }

void ShapeNote::add_tensors(const ort::Context &context, size_t node_index, size_t first, size_t count) {
    const ort::NodeIndex &index = *context.index;
    size_t position = node_index - index.first_node;
    if (position >= index.offsets.size() || index.offsets[position] < 0) return;
    first += index.offsets[position];
    for (size_t at = first; at < first + count && at < index.slots.size(); at++) {
        if (size_t(index.slots[at]) >= context.values.size()) continue;  // an optional one that is absent
        const ort::Value &value = context.values[index.slots[at]];
        // Sequences and maps have no shape. A weight that its kernel has packed is gone.
        if (value.tensor == nullptr || value.type == nullptr || value.type->kind != ort::DataType::kTensor ||
            value.tensor->element_type == nullptr)
            continue;
        write_varint(value.tensor->element_type->element);
        write_varint(value.tensor->rank);
        for (size_t axis = 0; axis < value.tensor->rank; axis++) write_varint(value.tensor->dimensions[axis]);
    }
}

Shapes read_note(const unsigned char *at, size_t size) {
    const unsigned char *end = at + size;
    Shapes shapes;
    shapes.id = read_varint(at, end);
    for (std::string &text : shapes.texts) {
        while (uint64_t type = read_varint(at, end)) {
            ElementType element = kElementTypes[type < std::size(kElementTypes) ? type : 0];
            text.append(text.empty() ? "" : ", ").append(element.name).append("[");
            uint64_t elements = 1;
            for (uint64_t axis = 0, rank = read_varint(at, end); axis < rank && at < end; axis++) {
                uint64_t length = read_varint(at, end);
                text.append(axis ? "," : "").append(std::to_string(length));
                elements *= length;
            }
            text.append("]");
            shapes.bytes += (elements * element.bits + 7) / 8;
        }
    }
    return shapes;
}
