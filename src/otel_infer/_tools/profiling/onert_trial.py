"""Loads a model and runs it once. trial_host.py runs this, since some files crash onert."""

import contextlib
import os
import signal
from typing import Any, Final

_MAX_RUN_SECONDS: Final = 2


def _run_briefly(session: Any) -> None:
    """Run it once. Only a crash counts, as a failure or a long loop may be due to these inputs."""
    import numpy as np

    signal.alarm(_MAX_RUN_SECONDS)
    with contextlib.suppress(Exception):
        arrays = [np.ones(info.dims) for info in session.get_inputs_tensorinfo()]
        session.set_inputs(len(arrays), arrays)
        session.run()


def main(onert: Any, path: str, backends: str) -> None:
    from onert.native.libnnfw_api_pybind import prepare_config

    os.environ["TRACING_MODE"] = os.environ["PROFILING_MODE"] = "0"  # These would write files.
    os.environ["EXECUTOR"] = "Linear"  # Parallel aborts at a mere failure.
    os.environ["WORKSPACE_DIR"] = os.devnull
    try:
        session = onert.infer.session(path, backends)
        if any(min(info.dims, default=0) < 0 for info in session.get_inputs_tensorinfo()):
            return
        session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        session.prepare()
    except Exception:
        raise RuntimeError from None  # onert has printed the cause, and its exception has none.
    _run_briefly(session)
