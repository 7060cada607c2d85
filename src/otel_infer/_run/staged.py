"""What changes for a run that is within a stage: its share of the caps, and whom it tells."""

from otel_infer._delivery import caps
from otel_infer._delivery.caps import Grant
from otel_infer._model import attributes as names
from otel_infer._model.shapes import NamedShapes
from otel_infer._run.spanned import Spanned
from otel_infer._run.stage import Ended, Place, Stage
from otel_infer._verdict.causes import Verdict


class Staged(Spanned):
    __slots__ = ["_verdict", "model", "shapes", "target"]
    _verdict: Verdict | None
    model: str
    shapes: NamedShapes | None  # of its inputs. Set it before `prepare`.
    target: int  # the id of what is run, by which a generation knows its steps
    # Few runs have these.
    _within: tuple[Stage, Place] | None = None
    _grant: Grant | None = None
    _is_withheld = False

    def _start_within(self, stage: Stage, now_ns: int) -> None:
        place, parent = stage.admit(self.target), self._parent
        self._within = stage, place
        self._own_annotations().attributes.update(place.attributes)
        share = caps.ROUTINE_SPANS if place.is_routine else 1.0
        if parent is not None and not self._route.take_span(parent, share) and place.is_routine:
            self._is_withheld, self._grant = True, Grant(share=0)
            self._withhold_span(parent, now_ns)
            return
        self._grant = Grant(share=caps.ROUTINE_JOBS if place.is_routine else caps.NOTABLE_JOBS)
        self._start_span(now_ns)

    def _make_notable(self, stage: Stage, failed: bool) -> None:
        """A slow or failed run in a stage gets the room that the routine ones have left."""
        found = self._verdict.of_run if self._verdict else {}
        is_worst = failed or stage.stands_out(found.get(names.SLOW_EXCESS_NS, 0))
        spans, jobs = (1.0, caps.NOTABLE_JOBS) if is_worst else (caps.SLOW_SPANS, caps.SLOW_JOBS)
        if self._is_withheld and self._parent and self._route.take_span(self._parent, spans):
            end_ns, self._is_withheld = self.end_ns, False
            self._start_span(self.start_ns)
            self.end_ns = end_ns
        if self._grant is not None and not self._is_withheld:
            self._grant.share = max(self._grant.share, jobs)

    def _tell(self, stage: Stage, place: Place, failed: bool) -> None:
        found = self._verdict.of_run if self._verdict else {}
        verdict = {key: value for key, value in found.items() if key.startswith(names.SLOW_PREFIX)}
        context = None if self._is_withheld else self._span_context
        times, place.shapes = (self.start_ns, self.end_ns), self.shapes
        stage.hear(Ended(self.model, place, context, *times, self.detailed, failed, verdict))
