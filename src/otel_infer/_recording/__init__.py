"""The hot path. `core` is the C core or, where that was not built, its pure-Python twin."""

import os
from typing import TYPE_CHECKING

from otel_infer._log import logger

_wanted = os.environ.get("OTEL_INFER_CORE", "").strip().lower()
if _wanted not in ("", "c", "python"):
    logger.warning("OTEL_INFER_CORE is ignored: expected c or python, not %r", _wanted)

if TYPE_CHECKING or _wanted == "python":
    from otel_infer._recording import twin as core
else:
    try:
        from otel_infer._recording import _core as core
    except ImportError:
        from otel_infer._recording import twin as core

__all__ = ["core"]
