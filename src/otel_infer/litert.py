"""LiteRT's `Interpreter`, made so that otel-infer can time its nodes. This imports LiteRT."""

from typing import Any

from ai_edge_litert import interpreter as _litert

from otel_infer._runtimes.litert.hook import environment_allows_hooks, init_with_probe

__all__ = ["Interpreter"]


class Interpreter(_litert.Interpreter):  # type: ignore[misc]
    """Takes the same arguments as LiteRT's. Pass it to `Telemetry.instrument` to trace it.

    It adds a delegate that claims no node. Where that cannot be had, it is a plain interpreter.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        native_hooks = environment_allows_hooks()
        init_with_probe(super().__init__, self, arguments, keywords, native_hooks)
