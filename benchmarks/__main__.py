"""Prints one table of ratios. Name groups to run only those: `make bench ARGS=spans`."""

import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.receiver import running_receiver
from benchmarks.table import print_rows
from otel_infer._core import core

GROUPS = (
    "spans",
    "hot_path",
    "events",
    "pytorch",
    "generation",
    "onnx",
    "tail",
    "openvino",
    "litert",
    "onert",
    "llama",
    "vllm_engine",
    "header",
    "report",
    "tuning",
    "stress",
    "endurance",
    "verdicts",
    "healthy",
)


def main(groups: list[str]) -> int:
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"no such group: {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    for variable in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[variable]
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", no_proxy="127.0.0.1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", OPENVINO_TELEMETRY_OPTOUT="1")
    print(f"Python {platform.python_version()}, {core.NAME}, {os.cpu_count()} cores\n")
    print("| Measure | Cost | Against | Ratio | Middle half | Target |")
    print("| --- " * 6 + "|", flush=True)
    missed = 0
    with running_receiver() as receiver:
        for group in groups or GROUPS:
            # A process each, or memory that one group has freed would hide growth in the next.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                missed += pool.submit(print_rows, group, receiver).result()
    return 1 if missed else 0


sys.exit(main(sys.argv[1:]))
