"""Applies OpenTelemetry's span limits to the spans that no SDK object checks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.attributes import BoundedAttributes

from otel_infer._model.records import Annotations

_OUR_PREFIXES = ("infer.", "error.type")
_VITALS_PREFIX = "infer.run."


@dataclass(frozen=True, slots=True)
class Limits:
    """The counts and lengths of the SDK's `SpanLimits`. None means no limit."""

    attributes: int | None = 128
    events: int | None = 128
    links: int | None = 128
    event_attributes: int | None = 128
    link_attributes: int | None = 128
    span_value_length: int | None = None
    value_length: int | None = None

    def add_attributes(self, annotations: Annotations, attributes: Mapping[str, Any]) -> None:
        """Clean a user's attributes and add them, counting those that do not fit."""
        cleaned = BoundedAttributes(None, attributes, max_value_len=self.span_value_length)
        for key, value in cleaned.items():
            if key in annotations.attributes or not is_full(
                annotations.attributes, self.attributes
            ):
                annotations.attributes[key] = value
            else:
                annotations.dropped_attributes += 1

    def apply(
        self, annotations: Annotations, attributes: dict[str, Any], reserved: int = 0
    ) -> Annotations:
        """Return `annotations` with as many of `attributes` as fit beside `reserved` others."""
        room = len(attributes) if self.attributes is None else max(0, self.attributes - reserved)
        if len(attributes) <= room and self.span_value_length is None:
            return (
                annotations
                if attributes is annotations.attributes
                else replace(annotations, attributes=attributes)
            )
        ordered = sorted(attributes.items(), key=lambda item: _drop_order(item[0]))
        kept = {key: _truncate(value, self.span_value_length) for key, value in ordered[:room]}
        dropped = annotations.dropped_attributes + len(attributes) - len(kept)
        return replace(annotations, attributes=kept, dropped_attributes=dropped)


NO_LIMITS = Limits(None, None, None, None, None)


def _drop_order(key: str) -> int:
    """Rank our keys before the user's, except the vitals, which a verdict's sentence sums up."""
    if key.startswith(_VITALS_PREFIX):
        return 2
    return 0 if key.startswith(_OUR_PREFIXES) else 1


def _truncate(value: Any, length: int | None) -> Any:
    if isinstance(value, list | tuple):
        return [_truncate(item, length) for item in value]
    return value[:length] if isinstance(value, str | bytes) else value


def is_full(items: Any, limit: int | None) -> bool:
    return limit is not None and len(items) >= limit
