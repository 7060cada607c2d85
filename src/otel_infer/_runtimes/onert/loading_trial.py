"""Loads a model and runs it once, as a script in a process of its own. Some files crash onert.

Its one argument is JSON: the search path, an empty folder, the model, and its backends.
"""

import contextlib
import json
import os
import sys
from typing import Any, Final

_SECONDS_OF_RUNNING: Final = 2


def _run_briefly(session: Any) -> None:
    """Only a crash counts. A failure, or a long loop, may be the doing of these inputs."""
    import ctypes
    import signal

    import numpy as np

    # A Python handler could not run, since onert keeps the GIL.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGALRM, libc._exit)
    signal.alarm(_SECONDS_OF_RUNNING)
    with contextlib.suppress(Exception):
        arrays = [np.ones(one.dims) for one in session.get_inputs_tensorinfo()]
        session.set_inputs(len(arrays), arrays)
        session.run()


def main(search_path: list[str], folder: str, path: str, backends: str) -> None:
    sys.path[:] = search_path
    import onert
    from onert.native.libnnfw_api_pybind import prepare_config

    os.environ["WORKSPACE_DIR"] = folder
    os.environ["TRACING_MODE"] = os.environ["PROFILING_MODE"] = "0"  # These would write files.
    os.environ["EXECUTOR"] = "Linear"  # Parallel aborts at a mere failure.
    session = onert.infer.session(path, backends)
    is_fixed = all(min(one.dims, default=0) >= 0 for one in session.get_inputs_tensorinfo())
    if is_fixed:
        session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        session.prepare()
    print("proven hook", flush=True)  # A crash after this takes it back.
    if is_fixed:
        _run_briefly(session)


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Exception:
        sys.exit(1)  # onert has printed the cause, and its exception has none.
