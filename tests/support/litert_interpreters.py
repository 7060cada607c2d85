"""Makes LiteRT interpreters that have our delegate, and reads LiteRT's own view of them."""

SIZE, SIZE_UNKNOWN = "infer.operation.size", "infer.operation.size_unknown"
MISSING, NODES = "infer.jobs.missing", "infer.litert.nodes"
# The inputs of `litert_models.lookup`, and the spans that it then gives.
LOOKUP = {"x": [[1, 2, 3, 4]], "rows": [0, 0]}
LOOKUP_JOBS = ["  xnnpack to squared", "  picked", "  xnnpack to y"]
LOOKUP_TREE = "\n".join(["infer m", *LOOKUP_JOBS])


def interpreter_of(model, **settings):
    from otel_infer.litert import Interpreter

    return Interpreter(model_content=model, **settings)


def listed_operations(interpreter):
    """Return each node's index, type and size. The sizes are real if there are no partitions."""
    sizes = {
        tensor["index"]: int(tensor["shape"].prod()) * tensor["dtype"]().itemsize
        for tensor in interpreter.get_tensor_details()
    }
    return [
        (op["index"], op["op_name"], sum(sizes[i] for i in [*op["inputs"], *op["outputs"]]))
        for op in interpreter._get_ops_details()
    ]


def plan_of(interpreter):
    """Return the type and the tensors of each node, partitions included."""
    return [
        (op["op_name"], [*op["inputs"], *op["outputs"]]) for op in interpreter._get_ops_details()
    ]


def other_than_info(result):
    """Return the lines that a program wrote to stderr, without LiteRT's own chatter."""
    return [line for line in result.stderr.splitlines() if not line.startswith("INFO: ")]
