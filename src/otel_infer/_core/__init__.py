"""Loads the hot path: `core` is the C core, or else its pure-Python fallback.

`native` is the C core or None. It alone has the buffer, the counters and the native call.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from otel_infer._util.errors import ConfigurationError
from otel_infer._util.log import logger


def _load_native() -> Any:
    wanted = os.environ.get("OTEL_INFER_CORE", "").strip().lower()
    if wanted not in ("", "c", "python"):
        logger.warning("OTEL_INFER_CORE is ignored: expected c or python, not %r", wanted)
    try:
        return None if wanted == "python" else importlib.import_module("otel_infer._core._native")
    except ImportError as error:
        if wanted == "c":
            raise ConfigurationError(
                f"OTEL_INFER_CORE is c, but the C core cannot be loaded ({error}):"
                " install otel-infer again with a C compiler, or unset the variable"
            ) from None
        return None


if TYPE_CHECKING:
    from otel_infer._core import _native as core
    from otel_infer._core import _native as native
else:
    native = _load_native()
    core = native or importlib.import_module("otel_infer._core.fallback")

__all__ = ["core", "native"]
