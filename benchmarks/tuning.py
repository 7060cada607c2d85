"""`profile --tune` on MiniLM: how long it takes, and whether a plain script finds its speed-ups."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.measuring import Result
from benchmarks.receiver import Receiver

_TOKENS = 64
# It uses nothing of ours but the advised lines. The rivals take turns, for the machine's moods.
_PLAIN_SCRIPT = f"""
import json, statistics, sys, time, numpy, onnxruntime
ids = numpy.arange(1000, 1000 + {_TOKENS})[None]
feeds = dict(input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)

def load(code, path=sys.argv[1]):
    names = dict(path=path, onnxruntime=onnxruntime, options=onnxruntime.SessionOptions())
    exec(code, names)
    if "compiled" in names:
        return lambda: names["compiled"](feeds)
    session = names.get("session") or onnxruntime.InferenceSession(path, names["options"])
    return lambda: session.run(None, feeds)

def median_ns(run):
    time.sleep(0.1)  # for the last rival's threads to stop spinning
    times = []
    for _ in range(20):
        started = time.perf_counter_ns()
        run()
        times.append(time.perf_counter_ns() - started)
    return statistics.median(times)

runs = [load(code) for code in sys.argv[2:]]
print(json.dumps([[median_ns(run) for run in runs] for _ in range(30)]))
"""


def results(receiver: Receiver) -> Iterator[Result]:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:

        def python(*arguments: str) -> bytes:
            command = [sys.executable, *arguments]
            return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout

        started = time.monotonic_ns()
        size = f"--dim=sequence_length={_TOKENS}"
        python("-m", "otel_infer", "profile", model, size, "--tune", "--out=.")
        yield Result(
            "MiniLM, `profile --tune`", [time.monotonic_ns() - started], "limit", [120e9], 1
        )

        tuning = json.loads(Path(folder, "tuning.json").read_text())
        faster = {one["title"]: one for one in tuning["variants"] if one["verdict"] == "faster"}
        if tuning["busy"] or tuning["untried"] or not faster:
            raise SystemExit(f"the measurement is void: {tuning}")
        codes = ("\n".join(one["code"]) for one in faster.values())
        rounds = json.loads(python("-c", _PLAIN_SCRIPT, model, "", *codes))
    for number, (title, variant) in enumerate(faster.items(), 1):
        plain = statistics.median(times[0] / times[number] for times in rounds)
        smaller, larger = sorted((100 * plain, 100 * variant["speedup"]))
        measure = f"{title}: {variant['speedup']:.2f}× by `--tune`, {plain:.2f}× by a plain script"
        yield Result(measure, [larger], "the smaller", [smaller], 1.15, unit="%")
