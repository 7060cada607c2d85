"""Gets runs onto the C core's path, and finds out what Python they still execute."""

import gc
import sys
from pathlib import Path

import otel_infer as oi


def warm(telemetry, call=None):
    """Make enough runs for a baseline. Until there is one, every run takes the Python path."""
    for _ in range(20):
        if call is None:
            with telemetry.run("m"):
                pass
        else:
            call()
    assert telemetry.flush()


def our_calls_in(action):
    """Return the names of otel-infer's Python functions that an action calls."""
    package, calls = str(Path(oi.__file__).parent), []

    def watch(frame, happening, _):
        if happening == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_qualname)

    gc.collect()  # Or the finalizer of an earlier test's garbage could run meanwhile.
    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls
