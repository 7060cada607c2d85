"""LiteRT models, built with the flatbuffer schema that ai_edge_litert ships.

`mobilenet` has the real architecture, with seeded random weights. Each function returns the
bytes of a .tflite file.
"""

import functools
import importlib
import math


def _schema():
    return importlib.import_module("ai_edge_litert.schema_py_generated")


class Graph:
    """One subgraph. Tensors are their indexes."""

    def __init__(self, builder, name):
        self._builder, self.raw = builder, _schema().SubGraphT()
        self.index, self.raw.name = len(builder.raw.subgraphs), name
        self.raw.tensors, self.raw.operators, self.raw.inputs, self.raw.outputs = [], [], [], []

    def tensor(self, name, shape, kind="float32", scale=None, data=None):
        """A length of -1 is free, and is 1 until the input is resized."""
        schema = _schema()
        made = schema.TensorT()
        made.name, made.type = name, getattr(schema.TensorType, kind.upper())
        made.shape = [abs(length) for length in shape]
        made.shapeSignature = list(shape) if -1 in shape else None
        if scale is not None:
            made.quantization = schema.QuantizationParametersT()
            made.quantization.scale, made.quantization.zeroPoint = [scale], [0]
        if data is not None:
            made.buffer, buffer = len(self._builder.raw.buffers), schema.BufferT()
            buffer.data = data.reshape(-1).view("uint8")
            self._builder.raw.buffers.append(buffer)
        self.raw.tensors.append(made)
        return len(self.raw.tensors) - 1

    def input(self, *described, **more):
        self.raw.inputs.append(self.tensor(*described, **more))
        return self.raw.inputs[-1]

    def constant(self, name, values, kind="float32", scale=None):
        import numpy as np

        data = np.array(values, kind)
        return self.tensor(name, data.shape, kind, scale, data)

    def node(self, kind, inputs, outputs, options=None, **settings):
        """`options` names the schema's table, such as "Conv2D". Returns `outputs`."""
        schema = _schema()
        made = schema.OperatorT()
        made.opcodeIndex, made.inputs = self._builder.code(kind), inputs
        made.outputs = outputs if isinstance(outputs, list) else [outputs]
        if options:
            made.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            made.builtinOptions = getattr(schema, f"{options}OptionsT")()
            vars(made.builtinOptions).update(settings)
        self.raw.operators.append(made)
        return outputs

    def returns(self, *outputs):
        self.raw.outputs = list(outputs)


class Builder:
    def __init__(self):
        self.raw, self._kinds = _schema().ModelT(), []
        self.raw.version, self.raw.buffers = 3, [_schema().BufferT()]
        self.raw.subgraphs, self.raw.operatorCodes, self.raw.signatureDefs = [], [], []

    def graph(self, name="main"):
        made = Graph(self, name)
        self.raw.subgraphs.append(made.raw)
        return made

    def code(self, kind):
        if kind not in self._kinds:
            made = _schema().OperatorCodeT()
            made.builtinCode = getattr(_schema().BuiltinOperator, kind)
            made.deprecatedBuiltinCode = min(made.builtinCode, 127)
            self._kinds.append(kind)
            self.raw.operatorCodes.append(made)
        return self._kinds.index(kind)

    def signature(self, key, graph):
        def named(index):
            made = _schema().TensorMapT()
            made.name, made.tensorIndex = graph.raw.tensors[index].name, index
            return made

        made = _schema().SignatureDefT()
        made.signatureKey, made.subgraphIndex = key, graph.index
        made.inputs = list(map(named, graph.raw.inputs))
        made.outputs = list(map(named, graph.raw.outputs))
        self.raw.signatureDefs.append(made)

    def finish(self):
        import flatbuffers

        packer = flatbuffers.Builder(1024)
        packer.Finish(self.raw.Pack(packer), b"TFL3")
        return bytes(packer.Output())


# Of MobileNet v1: the channels and the stride of each depthwise separable block.
_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
_BLOCKS += [(1024, 2), (1024, 1)]


@functools.cache
def mobilenet(side=224, width=1.0, quantized=False, batch=1):
    """MobileNet v1, of 31 operators, from `image` [1, side, side, 3] to `scores` [1, 1000]."""
    import numpy as np

    random, builder = np.random.default_rng(0), Builder()
    graph, relu6 = builder.graph(), _schema().ActivationFunctionType.RELU6
    kind, scale = ("int8", 0.05) if quantized else ("float32", None)

    def convolve(name, source, shape, stride, depthwise=False, activation=relu6):
        channels = shape[3 if depthwise else 0]
        # The classifier's are wider, so that the scores differ even in 8 bits.
        spread = math.sqrt(2 * channels / math.prod(shape)) * (1 if activation else 4)
        weights, step = random.standard_normal(shape, "float32"), None
        if quantized:
            weights, step = (weights * 32).clip(-127, 127), spread / 32
        else:
            weights *= spread
        bias = (np.zeros(channels), *(("int32", scale * step) if quantized else ()))
        inputs = [source, graph.constant(f"{name}/weights", weights, kind, step)]
        inputs.append(graph.constant(f"{name}/bias", *bias))
        length = math.ceil(graph.raw.tensors[source].shape[1] / stride)
        result = graph.tensor(name, [batch, length, length, channels], kind, scale)
        settings = {"strideW": stride, "strideH": stride, "fusedActivationFunction": activation}
        if depthwise:
            settings["depthMultiplier"] = 1
            return graph.node("DEPTHWISE_CONV_2D", inputs, result, "DepthwiseConv2D", **settings)
        return graph.node("CONV_2D", inputs, result, "Conv2D", **settings)

    had = int(32 * width)
    x = convolve(
        "stem", graph.input("image", [batch, side, side, 3], kind, scale), (had, 3, 3, 3), 2
    )
    for number, (channels, stride) in enumerate(_BLOCKS, 1):
        x = convolve(f"block{number}/depthwise", x, (1, 3, 3, had), stride, depthwise=True)
        x = convolve(f"block{number}/pointwise", x, (int(channels * width), 1, 1, had), 1)
        had = int(channels * width)
    length = graph.raw.tensors[x].shape[1]
    window = {"filterWidth": length, "filterHeight": length, "strideW": 1, "strideH": 1}
    pooled = graph.tensor("pool", [batch, 1, 1, had], kind, scale)
    graph.node("AVERAGE_POOL_2D", [x], pooled, "Pool2D", padding=1, **window)
    x = convolve("classifier", pooled, (1000, 1, 1, had), 1, activation=0)
    shape = graph.constant("logits/shape", [batch, 1000], "int32")
    x = graph.node("RESHAPE", [x, shape], graph.tensor("logits", [batch, 1000], kind, scale))
    scores = graph.tensor("scores", [batch, 1000], kind, 1 / 256 if quantized else None)
    if quantized:
        graph.raw.tensors[scores].quantization.zeroPoint = [-128]
    graph.returns(graph.node("SOFTMAX", [x], scores, "Softmax", beta=1.0))
    builder.signature("classify", graph)
    return builder.finish()


def _lookup(builder, name):
    graph = builder.graph(name)
    x, rows = graph.input("x", [-1, 4]), graph.input("rows", [2], "int32")
    twice = graph.node("ADD", [x, x], graph.tensor("twice", [-1, 4]), "Add")
    squared = graph.node("MUL", [twice, twice], graph.tensor("squared", [-1, 4]), "Mul")
    picked = graph.node("GATHER", [squared, rows], graph.tensor("picked", [2, 4]), "Gather")
    graph.returns(graph.node("ADD", [picked, picked], graph.tensor("y", [2, 4]), "Add"))
    builder.signature(name, graph)


def lookup(*signatures):
    """y = 2 * ((2 * x) ** 2)[rows]. XNNPACK leaves the GATHER, which fails on a wrong row."""
    builder = Builder()
    for name in signatures or ["lookup"]:
        _lookup(builder, name)
    return builder.finish()


def loop(growing=False):
    """While count < limit: x is doubled, in value or in length. Then an If negates it or not."""
    builder, length = Builder(), -1 if growing else 4
    main, test, body, then, otherwise = map(builder.graph, ["main", "test", "body", "then", "else"])

    def state(make, prefix):
        counters = [make(f"{prefix}{name}", [1], "int32") for name in ("count", "limit")]
        return [*counters, make(f"{prefix}x", [length])]

    count, limit, _ = state(test.input, "test/")
    test.returns(test.node("LESS", [count, limit], test.tensor("test/more", [1], "bool")))

    count, limit, x = state(body.input, "body/")
    one, doubled = body.constant("body/one", [1], "int32"), body.tensor("body/doubled", [length])
    count = body.node("ADD", [count, one], body.tensor("body/next", [1], "int32"), "Add")
    if growing:
        body.node("CONCATENATION", [x, x], doubled, "Concatenation")
    else:
        body.node("ADD", [x, x], doubled, "Add")
    body.returns(count, limit, doubled)

    for graph, kind in ((then, "NEG"), (otherwise, "ZEROS_LIKE")):
        x = graph.input(f"{graph.raw.name}/x", [length])
        graph.returns(graph.node(kind, [x], graph.tensor(f"{graph.raw.name}/y", [length])))

    given, flag = state(main.input, ""), main.input("flag", [1], "bool")
    graphs = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index}
    looped = main.node("WHILE", given, state(main.tensor, "loop/"), "While", **graphs)
    graphs = {"thenSubgraphIndex": then.index, "elseSubgraphIndex": otherwise.index}
    main.returns(main.node("IF", [flag, looped[2]], main.tensor("y", [length]), "If", **graphs))
    return builder.finish()


def trial():
    """The model in the package's trial.py: a partition, a quantized node, and an If."""
    builder = Builder()
    main, branch = builder.graph(), builder.graph("branch")
    x, rows = branch.input("bx", [-1, 2]), branch.input("brows", [1], "int32")
    branch.returns(branch.node("GATHER", [x, rows], branch.tensor("inner", [1, 2]), "Gather"))

    x, rows = main.input("x", [-1, 2]), main.input("rows", [1], "int32")
    twice = main.node("ADD", [x, x], main.tensor("twice", [-1, 2]), "Add")
    scaled = main.node("MUL", [twice, main.constant("w", [3, 5])], main.tensor("s", [-1, 2]), "Mul")
    given = [main.constant("flag", [True], "bool"), scaled, rows]
    graphs = {"thenSubgraphIndex": branch.index, "elseSubgraphIndex": branch.index}
    picked = main.node("IF", given, main.tensor("picked", [1, 2]), "If", **graphs)
    main.returns(main.node("QUANTIZE", [picked], main.tensor("y", [1, 2], "int8", 0.5)))
    return builder.finish()


def nonzero():
    """The places of x's nonzero values, as floats: a tensor whose size depends on the data."""
    builder = Builder()
    graph = builder.graph()
    x = graph.input("x", [8])
    places = graph.node("WHERE", [x], graph.tensor("places", [-1, 1], "int64"))
    floats = graph.node("CAST", [places], graph.tensor("floats", [-1, 1]))
    graph.returns(graph.node("ADD", [floats, floats], graph.tensor("y", [-1, 1]), "Add"))
    return builder.finish()


def feed(interpreter, **values):
    """Resizes the named inputs to fit, allocates, and sets them. Returns the interpreter."""
    import numpy as np

    inputs = {one["name"]: one for one in interpreter.get_input_details()}
    arrays = {
        inputs[name]["index"]: np.array(v, inputs[name]["dtype"]) for name, v in values.items()
    }
    for index, array in arrays.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in arrays.items():
        interpreter.set_tensor(index, array)
    return interpreter


def outputs(interpreter, **values):
    """Runs it once on those inputs."""
    feed(interpreter, **values).invoke()
    return [interpreter.get_tensor(one["index"]) for one in interpreter.get_output_details()]
