"""Gets the collector in place just before a program first uses a `Core`. It imports no OpenVINO.

That is the last moment: OpenVINO looks for a collector only as it loads its CPU plugin.
"""

import functools
import importlib.util
import sys
from contextlib import suppress
from typing import Any

from otel_infer._util.log import warn


@functools.cache
def prepare(native_hooks: bool) -> None:
    """Arrange for `Core` to be intercepted, now or whenever OpenVINO is imported."""
    try:
        if sys.modules.get("openvino") or importlib.util.find_spec("openvino"):
            import wrapt

            intercept = functools.partial(_intercept_first_use, native_hooks)
            wrapt.register_post_import_hook(intercept, "openvino")
    except Exception:
        warn("OpenVINO could not be prepared for tracing", traceback=True)


def _intercept_first_use(native_hooks: bool, openvino: Any) -> None:
    """Give `Core` a `__getattribute__` that attaches the collector, and then removes itself."""

    def attach_and_get(core: object, name: str) -> Any:
        try:
            from otel_infer._runtimes.openvino.hook import attach_and_patch

            attach_and_patch(native_hooks)
        except Exception:
            warn("OpenVINO could not be prepared for tracing", traceback=True)
        with suppress(AttributeError):  # Another thread may have come first.
            del openvino.Core.__getattribute__
        return getattr(core, name)

    with suppress(AttributeError):
        if native_hooks or "__getattribute__" not in vars(openvino.Core):
            openvino.Core.__getattribute__ = attach_and_get
