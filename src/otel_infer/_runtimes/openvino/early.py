"""Gets the collector in place just before a program first uses a `Core`. It imports no OpenVINO.

That is the last moment: OpenVINO looks for a collector only as it loads its CPU plugin.
"""

import functools
import importlib
import importlib.util
import sys
from contextlib import suppress
from typing import Any

from otel_infer._util.log import warn


@functools.cache
def prepare(native_hooks: bool) -> None:
    try:
        if sys.modules.get("openvino") or importlib.util.find_spec("openvino"):
            import wrapt

            wrapt.register_post_import_hook(functools.partial(_watch, native_hooks), "openvino")
    except Exception:
        warn("OpenVINO could not be prepared for tracing", traceback=True)


def _watch(native_hooks: bool, openvino: Any) -> None:
    def begin_at_first_use(core: object, name: str) -> Any:
        try:
            importlib.import_module(f"{__package__}.origins").begin_noting(native_hooks)
        except Exception:
            warn("OpenVINO could not be prepared for tracing", traceback=True)
        with suppress(AttributeError):  # Another thread may have come first.
            del openvino.Core.__getattribute__
        return getattr(core, name)

    with suppress(AttributeError):
        if native_hooks or "__getattribute__" not in vars(openvino.Core):
            openvino.Core.__getattribute__ = begin_at_first_use
