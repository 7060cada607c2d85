"""The program that `run_trial` starts. It runs a trial script, and prints the outcome as JSON.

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

_MAX_REASON_LENGTH: Final = 600  # characters, so that the line fits in any pipe


def _import_file(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(Path(path).name.partition(".")[0], path)
    if spec is None or spec.loader is None:
        raise RuntimeError(f"{path} cannot be loaded")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call_script(request: dict[str, Any]) -> Any:
    """Import the runtime and the modules that were handed over, and call the script with them."""
    sys.path[:] = request["search_path"]
    trial = _import_file(request["script"])
    # Importing a module that is None here fails at once.
    sys.modules.update(dict.fromkeys(getattr(trial, "NOT_IMPORTED", ()), None))
    name, file = request["runtime"]
    if (runtime := importlib.import_module(name)).__file__ != file:
        raise RuntimeError("a new process imports another copy of it")
    modules = map(_import_file, request["files"])
    return getattr(trial, request["function"])(runtime, *modules, *request["arguments"])


def _run_in_child(request: dict[str, Any], reply_fd: int) -> None:
    signal.alarm(request["seconds"])
    try:
        reply = {"result": _call_script(request)}
    except Exception as error:
        reply = {"kind": "failed", "reason": " ".join(str(error).split())[:_MAX_REASON_LENGTH]}
    os.write(reply_fd, json.dumps(reply).encode())


def _outcome(exit_status: int, reply: dict[str, Any], last_error_line: str) -> dict[str, Any]:
    """Combine what the child replied with how it ended."""
    if "reason" in reply:
        return reply | {"reason": reply["reason"] or last_error_line or "no reason is given"}
    if os.WIFSIGNALED(exit_status) and os.WTERMSIG(exit_status) == signal.SIGALRM:
        return {"kind": "hung", "reason": "checking it hung a trial process"}
    if exit_status:  # A crash on the way out may be the hook's doing too.
        return {"kind": "crashed", "reason": "checking it crashed a trial process"}
    return reply or {"result": None}


def main(request: dict[str, Any]) -> None:
    """Run the trial in a child and watch it, since the application may see no exit status."""
    for inherited in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    reply_read, reply_write = os.pipe()
    stderr_read, stderr_write = os.pipe()
    if not (child := os.fork()):
        os.dup2(2, 1)  # Only our own line may go to stdout.
        os.dup2(stderr_write, 2)
        _run_in_child(request, reply_write)
        return
    os.close(reply_write)
    os.close(stderr_write)
    with os.fdopen(stderr_read, errors="replace") as stderr, os.fdopen(reply_read) as replies:
        last_error_line = stderr.read().strip().rpartition("\n")[2][:_MAX_REASON_LENGTH]
        reply = json.loads(replies.read() or "{}")
    _, exit_status = os.waitpid(child, 0)
    print(json.dumps(_outcome(exit_status, reply, last_error_line)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
