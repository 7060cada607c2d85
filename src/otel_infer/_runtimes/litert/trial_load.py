"""Loads a model file, as a script in a process of its own, where a crash harms nobody."""

import json
import sys
from pathlib import Path


def main(search_path: list[str], path: str, resolver: str, signature: str | None) -> None:
    sys.path[:] = search_path
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:
        content = Path(path).read_bytes()
        if content[4:8] != b"TFL3":
            raise ValueError("it is not a .tflite file")
        # LiteRT checks the structure only of a model that it is given in memory.
        kind = OpResolverType[resolver]
        interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kind)
        interpreter.allocate_tensors()
        if signature in interpreter.get_signature_list():
            graphs = interpreter._interpreter
            graphs.AllocateTensors(graphs.GetSubgraphIndexFromSignature(signature))
    except Exception as error:
        print("refused", flush=True)
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
