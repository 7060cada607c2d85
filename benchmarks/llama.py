"""A decode of SmolLM2 on llama.cpp. `make bench-llama` runs it in the environment that has that."""

import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Result, interleave
from benchmarks.receiver import Receiver
from benchmarks.service import Service

_PROMPT = list(range(1000, 1016))
_DECODES, _ROUNDS = 8, 240


def _decode_ns(generate: Any, llama: Any, outputs: set[tuple[int, ...]]) -> float:
    """The wall time of each later token, with its sampling. The prompt is in the cache."""
    tokens = generate(llama, _PROMPT, temp=0)
    next(tokens)
    started = time.perf_counter_ns()
    written = tuple(next(tokens) for _ in range(_DECODES))
    elapsed = time.perf_counter_ns() - started
    tokens.close()
    outputs.add(written)
    return elapsed / _DECODES


def _measure(receiver: Receiver, path: Path, threads: int) -> Result:
    """One model serves both, since two differ by where their memory lies."""
    from llama_cpp import Llama

    llama = Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)
    llama.eval(_PROMPT)
    outputs: set[tuple[int, ...]] = set()
    with Service(receiver, {}) as service:
        traced = type(service.telemetry.instrument(llama))

        def measure(cls: Any) -> float:
            llama.__class__ = cls
            return _decode_ns(cls.generate, llama, outputs)

        rivals = {"traced": lambda: measure(traced), "bare": lambda: measure(Llama)}
        costs = interleave(rivals, _ROUNDS)
        service.flush()
    receiver.expect(service.spans)
    if len(outputs) != 1 or service.job_spans < 500:
        raise SystemExit("an output changed, or no step has jobs: the measurement is void")
    measure_name = f"A decode of SmolLM2 on llama.cpp, the default, {threads} thread(s)"
    return Result(measure_name, costs["traced"], "bare", costs["bare"], 1.02)


def results(receiver: Receiver) -> Iterator[Result]:
    if importlib.util.find_spec("llama_cpp") is None:
        print("llama.cpp is left out: `make bench-llama` measures it.", file=sys.stderr)
        return
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import smollm

    with tempfile.TemporaryDirectory() as folder:
        path = smollm.write(Path(folder, "smol.gguf"))
        for threads in (1, 2):
            yield _measure(receiver, path, threads)
