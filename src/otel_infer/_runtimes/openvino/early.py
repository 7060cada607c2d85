"""Gets the collector in place before a program compiles a model. It imports no OpenVINO."""

import functools
import importlib
import importlib.util
import sys

from otel_infer._util.log import warn


def prepare(native_hooks: bool) -> None:
    """Acts at once if OpenVINO has been imported, and otherwise as soon as it is."""
    try:
        if sys.modules.get("openvino"):
            _begin(native_hooks)
        elif importlib.util.find_spec("openvino") is not None:
            _begin_after_import(native_hooks)
    except Exception:
        warn("OpenVINO could not be prepared for tracing", traceback=True)


@functools.cache
def _begin_after_import(native_hooks: bool) -> None:
    import wrapt

    wrapt.register_post_import_hook(lambda module: prepare(native_hooks), "openvino")


def _begin(native_hooks: bool) -> None:
    importlib.import_module("otel_infer._runtimes.openvino.origins").begin_noting(native_hooks)
