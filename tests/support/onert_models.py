"""Writes small models in TFLite's format, which Circle's extends."""

import json
from dataclasses import dataclass, field

import numpy as np

from support.needs import need_module

_TYPES = {"float32": 0, "int32": 2, "uint8": 3, "bool": 6}
# An operator's code, and the kind of its options.
ADD, FULLY_CONNECTED, LESS = (0, 11), (9, 8), (58, 41)
DEQUANTIZE, QUANTIZE = (6, 0), (114, 0)
IF, RELU, RESHAPE, TANH, WHILE = (118, 92), (19, 0), (22, 0), (28, 0), (119, 93)


@dataclass(eq=False)
class Tensor:
    shape: tuple
    type: str = "float32"
    value: np.ndarray | None = None


def constant(value, type="float32"):
    array = np.asarray(value, type)
    return Tensor(array.shape, type, array)


@dataclass
class Graph:
    inputs: list
    outputs: list = field(default_factory=list)
    operators: list = field(default_factory=list)

    def add(self, kind, *inputs, shape=None, type=None, subgraphs=()):
        """The result is like the first input, unless it is told otherwise."""
        result = Tensor(shape or inputs[0].shape, type or inputs[0].type)
        self.operators.append((kind, inputs, result, subgraphs))
        return result

    def giving(self, *outputs):
        self.outputs = list(outputs)
        return self


class _Writer:
    def __init__(self):
        self.builder = need_module("flatbuffers", "flatbuffers").Builder()
        self.buffers, self.codes = [self.table()], []

    def table(self, *fields):
        """Each field is its slot, its type as the builder spells it, and its value."""
        self.builder.StartObject(8)
        for slot, kind, value in fields:
            getattr(self.builder, f"Prepend{kind}Slot")(slot, value, 0)
        return self.builder.EndObject()

    def numbers(self, slot, values, type="int32"):
        return slot, "UOffsetTRelative", self.builder.CreateNumpyVector(np.array(values, type))

    def tables(self, slot, tables):
        self.builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self.builder.PrependUOffsetTRelative(table)
        return slot, "UOffsetTRelative", self.builder.EndVector()

    def tensor(self, tensor, number):
        name = 3, "UOffsetTRelative", self.builder.CreateString(f"t{number}")
        fields = [self.numbers(0, np.abs(tensor.shape)), (1, "Int8", _TYPES[tensor.type]), name]
        if -1 in tensor.shape:
            fields.append(self.numbers(7, tensor.shape))
        if tensor.value is not None:
            fields.append((2, "Uint32", len(self.buffers)))
            data = np.frombuffer(tensor.value.tobytes(), "uint8")
            self.buffers.append(self.table(self.numbers(0, data, "uint8")))
        if tensor.type == "uint8":
            scale = self.table(self.numbers(2, [1], "float32"), self.numbers(3, [0], "int64"))
            fields.append((4, "UOffsetTRelative", scale))
        return self.table(*fields)

    def graph(self, graph):
        used = [one for _, inputs, result, _ in graph.operators for one in (*inputs, result)]
        tensors = {
            one: at for at, one in enumerate(dict.fromkeys(filter(None, graph.inputs + used)))
        }
        operators = []

        def indexes(slot, some):
            return self.numbers(slot, [tensors.get(one, -1) for one in some])

        for (code, options), inputs, result, subgraphs in graph.operators:
            fields = [(0, "Uint32", len(self.codes)), indexes(1, inputs), indexes(2, [result])]
            self.codes.append(self.table((0, "Int8", code), (3, "Int32", code)))
            if options:
                own = self.table(*[(slot, "Int32", one) for slot, one in enumerate(subgraphs)])
                fields += [(3, "Uint8", options), (4, "UOffsetTRelative", own)]
            operators.append(self.table(*fields))
        written = self.tables(0, [self.tensor(*pair) for pair in tensors.items()])
        ends = indexes(1, graph.inputs), indexes(2, graph.outputs)
        return self.table(written, *ends, self.tables(3, operators))


def write(path, graphs):
    writer = _Writer()
    written = writer.tables(2, [writer.graph(graph) for graph in graphs])
    lists = writer.tables(1, writer.codes), writer.tables(4, writer.buffers)
    model = writer.table((0, "Uint32", 3), written, *lists)
    writer.builder.Finish(model, b"CIR0" if path.suffix == ".circle" else b"TFL3")
    path.write_bytes(writer.builder.Output())
    return str(path)


def write_package(folder, graphs):
    (folder / "metadata").mkdir(parents=True)
    write(folder / "model.circle", graphs)
    manifest = {"models": ["model.circle"], "model-types": ["circle"]}
    (folder / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
    return str(folder)


def dense(layers=2, width=16, rows=1):
    """Layers of FullyConnected and Tanh. The last has no bias."""
    random, graph = np.random.default_rng(0), Graph([x := Tensor((rows, width))])
    for left in reversed(range(layers)):
        weights = constant(random.normal(size=(width, width)) / width**0.5)
        bias = constant(np.ones(width)) if left else None
        x = graph.add(TANH, graph.add(FULLY_CONNECTED, x, weights, bias))
    return [graph.giving(x)]


def _counting_to(limit):
    """A While's condition and body."""
    test, step = Graph([Tensor((1,))]), Graph([Tensor((1,))])
    test.giving(test.add(LESS, *test.inputs, constant([limit]), type="bool"))
    return [test, step.giving(step.add(ADD, *step.inputs, constant([1])))]


def branching():
    """Counts an input below 3 up to 3, in a While within an If. Any other gets a ReLU."""
    main, then, otherwise = (Graph([Tensor((1,))]) for _ in range(3))
    is_small = main.add(LESS, *main.inputs, constant([3]), type="bool")
    main.giving(main.add(IF, is_small, *main.inputs, type="float32", subgraphs=(1, 2)))
    then.giving(then.add(WHILE, *then.inputs, subgraphs=(3, 4)))
    return [main, then, otherwise.giving(otherwise.add(RELU, *otherwise.inputs)), *_counting_to(3)]


def reshaping():
    """Its second input is the new shape, so a wrong one fails within the If's branch."""
    main, branch, other = (Graph([Tensor((4,)), Tensor((2,), "int32")]) for _ in range(3))
    x, shape = main.inputs
    given = constant([True], "bool"), main.add(RELU, x), shape
    main.giving(main.add(IF, *given, shape=(2, 2), type="float32", subgraphs=(1, 2)))
    return [main, *(g.giving(g.add(RESHAPE, *g.inputs, shape=(2, 2))) for g in (branch, other))]


def endless():
    main = Graph([Tensor((1,))])
    return [main.giving(main.add(WHILE, *main.inputs, subgraphs=(1, 2))), *_counting_to(np.inf)]


def crashing():
    """onert compiles it, and then reads a tensor that has no memory."""
    graph = Graph([x := Tensor((1,))])
    return [graph.giving(graph.add(ADD, x, Tensor((1,))))]


def quantized():
    """Its input and output are uint8."""
    graph = Graph([x := Tensor((1, 8), "uint8")])
    return [graph.giving(graph.add(ADD, x, x))]


def of_the_trial():
    """The model that trial.py holds."""
    main = Graph([Tensor((1,)), Tensor((2,), "int32")])
    x, shape = main.inputs
    rounded = main.add(QUANTIZE, main.add(WHILE, x, subgraphs=(1, 2)), type="uint8")
    restored = main.add(DEQUANTIZE, rounded, type="float32")
    return [main.giving(main.add(RESHAPE, restored, shape, shape=(1, 1))), *_counting_to(2)]
