"""Runs a trial in a process of its own, where a crash harms nobody, and prints a line of JSON.

Files are loaded by their paths, because importing otel_infer would take longer than most trials do.
"""

import importlib
import importlib.util
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, Final

_LONGEST_REASON: Final = 600  # characters, so that the line fits in any pipe


def _load(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(Path(path).name.partition(".")[0], path)
    if spec is None or spec.loader is None:
        raise RuntimeError(f"{path} cannot be loaded")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(request: dict[str, Any]) -> Any:
    sys.path[:] = request["search_path"]
    trial = _load(request["script"])
    # Importing a module that is None here fails at once.
    sys.modules.update(dict.fromkeys(getattr(trial, "NOT_IMPORTED", ()), None))
    name, file = request["runtime"]
    if (runtime := importlib.import_module(name)).__file__ != file:
        raise RuntimeError("a new process imports another copy of it")
    modules = map(_load, request["files"])
    return getattr(trial, request["function"])(runtime, *modules, *request["arguments"])


def _try(request: dict[str, Any], answers: int) -> None:
    signal.alarm(request["seconds"])
    try:
        answer = {"result": _call(request)}
    except Exception as error:
        answer = {"kind": "failed", "reason": " ".join(str(error).split())[:_LONGEST_REASON]}
    os.write(answers, json.dumps(answer).encode())


def _judge(status: int, answer: dict[str, Any], last_printed: str) -> dict[str, Any]:
    if "reason" in answer:
        return answer | {"reason": answer["reason"] or last_printed or "no reason is given"}
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM:
        return {"kind": "hung", "reason": "checking it hung a trial process"}
    if status:  # A crash on the way out may be the hook's doing too.
        return {"kind": "crashed", "reason": "checking it crashed a trial process"}
    return answer or {"result": None}


def main(request: dict[str, Any]) -> None:
    """Watch the trial from outside, since the application may not get to see an exit status."""
    for inherited in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    answers, printed = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.dup2(2, 1)
        os.dup2(printed[1], 2)
        _try(request, answers[1])
        return
    os.close(answers[1])
    os.close(printed[1])
    with os.fdopen(printed[0], errors="replace") as lines, os.fdopen(answers[0]) as answer:
        last_printed = lines.read().strip().rpartition("\n")[2][:_LONGEST_REASON]
        found = json.loads(answer.read() or "{}")
    print(json.dumps(_judge(os.waitpid(child, 0)[1], found, last_printed)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
