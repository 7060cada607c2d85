"""The standard limits on what a span holds, for the spans that no SDK object checks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.attributes import BoundedAttributes

from otel_infer._model.records import Annotations

_OURS = ("infer.", "error.type")
_VITALS = "infer.run."


@dataclass(frozen=True, slots=True)
class Limits:
    """None means no limit."""

    attributes: int | None = 128
    events: int | None = 128
    links: int | None = 128
    event_attributes: int | None = 128
    link_attributes: int | None = 128
    span_value_length: int | None = None
    value_length: int | None = None

    def add_attributes(self, own: Annotations, attributes: Mapping[str, Any]) -> None:
        cleaned = BoundedAttributes(None, attributes, max_value_len=self.span_value_length)
        for key, value in cleaned.items():
            if key in own.attributes or not is_full(own.attributes, self.attributes):
                own.attributes[key] = value
            else:
                own.dropped_attributes += 1

    def applied(
        self, own: Annotations, attributes: dict[str, Any], reserved: int = 0
    ) -> Annotations:
        """`own` with these attributes, as far as they fit beside `reserved` others."""
        room = len(attributes) if self.attributes is None else max(0, self.attributes - reserved)
        if len(attributes) <= room and self.span_value_length is None:
            return own if attributes is own.attributes else replace(own, attributes=attributes)
        ordered = sorted(attributes.items(), key=lambda item: _rank(item[0]))
        kept = {key: _cut(value, self.span_value_length) for key, value in ordered[:room]}
        dropped = own.dropped_attributes + len(attributes) - len(kept)
        return replace(own, attributes=kept, dropped_attributes=dropped)


NO_LIMITS = Limits(None, None, None, None, None)


def _rank(key: str) -> int:
    """Ours are kept before the user's, except the vitals, which a verdict's sentence sums up."""
    return 2 if key.startswith(_VITALS) else int(not key.startswith(_OURS))


def _cut(value: Any, length: int | None) -> Any:
    if isinstance(value, list | tuple):
        return [_cut(item, length) for item in value]
    return value[:length] if isinstance(value, str | bytes) else value


def is_full(items: Any, limit: int | None) -> bool:
    return limit is not None and len(items) >= limit
