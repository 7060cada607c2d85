"""The ways to run a model that are worth a try, and the Python that loads each one.

A worker executes those very lines, so the code that is advised is the code that was measured.
"""

import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Final, Self

import psutil

from otel_infer._tools.profiling.contention import usable_cores
from otel_infer._tools.profiling.loading import RUNTIMES, LoadOptions
from otel_infer._util.text import counted

Shapes = Mapping[str, Sequence[int]]

_READERS: Final = {".onnx": ("onnxruntime", "openvino"), ".tflite": ("litert", "onert")}
_PACKAGES: Final = {"litert": "ai_edge_litert"}  # where it is not the runtime's name
_OPENVINO_TYPES: Final = {"float32": "f32", "bfloat16": "bf16"}


@dataclass(frozen=True, slots=True)
class Variant:
    """A runtime and its settings. The defaults leave the runtime's own."""

    runtime: str
    precision: str | None = None
    threads: int | None = None
    spinning: bool = True
    optimization: str | None = None
    static_shapes: bool = False
    xnnpack: bool = True
    compiled: bool = False

    @classmethod
    def given(cls, runtime: str, options: LoadOptions) -> Self:
        """Return the one that the command line asks for."""
        providers = {name.lower() for name in options.providers}
        xnnpack = runtime != "litert" or providers != {"cpu"}
        return cls(runtime, threads=options.threads, xnnpack=xnnpack)

    def changes(self, base: "Variant") -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != getattr(base, key)}

    def title(self, base: "Variant") -> str:
        words = {
            "runtime": RUNTIMES[self.runtime].title,
            "precision": "int8 quantisation" if self.precision == "int8" else self.precision,
            "threads": self.threads and counted(self.threads, "thread"),
            "spinning": "no spinning",
            "optimization": f"{self.optimization} graph optimisation",
            "static_shapes": "static shapes",
            "xnnpack": "XNNPACK" if self.runtime == base.runtime else None,
            "compiled": "torch.compile",
        }
        return ", ".join(str(words[key]) for key in self.changes(base) if words[key])


def _thread_counts() -> list[int]:
    logical = len(usable_cores())
    physical = min(logical, psutil.cpu_count(logical=False) or logical)
    return sorted({logical, physical, physical // 2, physical // 4, 1} - {0}, reverse=True)


def _other_runtimes(base: Variant, options: LoadOptions) -> Iterator[Variant]:
    if options.libraries or options.signature is not None:
        return
    for runtime in _READERS.get(options.path.suffix.lower(), ()):
        if runtime != base.runtime and importlib.util.find_spec(_PACKAGES.get(runtime, runtime)):
            yield (other := Variant(runtime, threads=base.threads))
            if runtime == "openvino":  # It lowers the precision where the processor gains by that.
                yield replace(other, precision="float32")


def candidates(base: Variant, options: LoadOptions) -> list[Variant]:
    """Return the variants that differ in one thing. The likeliest to help come first."""
    threads: list[dict[str, Any]] = [{"threads": count} for count in _thread_counts()]
    int8, bfloat16, passive = {"precision": "int8"}, {"precision": "bfloat16"}, {"spinning": False}
    offers: dict[str, list[dict[str, Any]]] = {
        "onnxruntime": [
            *[int8] * (options.path.suffix.lower() != ".ort"),
            *threads,
            passive,
            *({"optimization": level} for level in ("extended", "basic")),
        ],
        "openvino": [{"static_shapes": True}, *threads, bfloat16, {"precision": "float32"}],
        "litert": [{"xnnpack": True}, *threads],
        "onert": threads,
        # An exported program has no `Linear` modules to quantise.
        "pytorch": [
            *[int8] * (not options.path.is_file()),
            *(bfloat16, *threads, passive, {"compiled": True}),
        ],
    }
    first, *rest = (replace(base, **changes) for changes in offers[base.runtime])
    return [one for one in (first, *_other_runtimes(base, options), *rest) if one != base]


def _literal(text: str) -> str:
    """Quote a user's text for Python. JSON's quotes match the other lines, but not its escapes."""
    return json.dumps(text) if text.isascii() else repr(text)


def _onnxruntime(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    yield "import onnxruntime"
    yield "options = onnxruntime.SessionOptions()"
    for library in options.libraries:
        yield f"options.register_custom_ops_library({_literal(str(library.absolute()))})"
    if variant.threads:
        yield f"options.intra_op_num_threads = {variant.threads}"
    if not variant.spinning:
        yield 'options.add_session_config_entry("session.intra_op.allow_spinning", "0")'
    if variant.optimization:
        level = f"onnxruntime.GraphOptimizationLevel.ORT_ENABLE_{variant.optimization.upper()}"
        yield f"options.graph_optimization_level = {level}"
    source = "path"
    if variant.precision == "int8":
        source = _literal(f"{options.path.stem}.int8.onnx")
        # Given a path, it would write a file of its own beside the model.
        yield "import onnx; from onnxruntime.quantization import quantize_dynamic"
        yield f'quantize_dynamic(onnx.load(path), {source}, ["MatMul"], per_channel=True)'
    yield f'session = onnxruntime.InferenceSession({source}, options, ["CPUExecutionProvider"])'


def _openvino(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    config: dict[str, Any] = {}
    if variant.precision:
        config["INFERENCE_PRECISION_HINT"] = _OPENVINO_TYPES[variant.precision]
    if variant.threads:
        config["INFERENCE_NUM_THREADS"] = variant.threads
    yield "import openvino"
    source = "path"
    if variant.static_shapes:
        source = "model"
        yield "model = openvino.Core().read_model(path)"
        sizes = (f"{_literal(name)}: {list(shape)}" for name, shape in shapes.items())
        yield f"model.reshape({{{', '.join(sizes)}}})"
    settings = f", {json.dumps(config)}" if config else ""
    yield f'compiled = openvino.Core().compile_model({source}, "CPU"{settings})'


def _litert(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    arguments = f", num_threads={variant.threads}" if variant.threads else ""
    yield "from ai_edge_litert.interpreter import Interpreter"
    if not variant.xnnpack:
        yield "from ai_edge_litert.interpreter import OpResolverType"
        resolver = "OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        arguments += f", experimental_op_resolver_type={resolver}"
    yield f"interpreter = Interpreter(path{arguments})"


def _onert(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    if variant.threads:
        yield f'import os; os.environ["NUM_THREADS"] = "{variant.threads}"  # before onert loads'
    yield "import onert"
    backends = ";".join(options.providers).lower() or "cpu"
    yield f"session = onert.infer.session(path, {_literal(backends)})"


def _llama_cpp(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    count = variant.threads
    yield f"llama = llama_cpp.Llama(path, n_threads={count}, n_threads_batch={count})"


def _pytorch(variant: Variant, options: LoadOptions, shapes: Shapes) -> Iterator[str]:
    if not variant.spinning:
        yield 'import os; os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # before importing torch'
    yield "import torch"
    yield "model = load()"
    if variant.threads:
        yield f"torch.set_num_threads({variant.threads})"
    if variant.precision == "int8":
        yield "torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)"
    elif variant.precision:
        yield f'model.forward = torch.autocast("cpu", torch.{variant.precision})(model.forward)'
    if variant.compiled:
        yield "model.compile()"


_PROGRAMS: Final = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "litert": _litert,
    "onert": _onert,
    "llama_cpp": _llama_cpp,
    "pytorch": _pytorch,
}


def program(variant: Variant, options: LoadOptions, shapes: Shapes) -> list[str]:
    """Return the lines that load the file `path`. PyTorch's get their model from `load()`."""
    return list(_PROGRAMS[variant.runtime](variant, options, shapes))


def code(variant: Variant, base: Variant, options: LoadOptions, shapes: Shapes) -> list[str]:
    """Return the lines that turn a variant on, which are those that `base` does not have."""
    known = program(base, options, shapes)
    return [line for line in program(variant, options, shapes) if line not in known]
