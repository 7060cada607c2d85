"""`TracedScheduler`, which reports one vLLM scheduler's requests and steps to a `TracedEngine`."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from otel_infer._adapters import Host, Step, TracedEngine, TracedModel
from otel_infer._adapters.interface import model_id
from otel_infer._runtimes.vllm import compat
from otel_infer._runtimes.vllm.propagation import context_of
from otel_infer._util.interrupts import reraise_signal_exception
from otel_infer._util.log import logger

_ATTRIBUTE: Final = "_otel_infer"
_MAX_STEPS_IN_FLIGHT: Final = 64


def tracer_of(scheduler: object) -> "TracedScheduler | None":
    return getattr(scheduler, _ATTRIBUTE, None)


class TracedScheduler:
    """Wraps the methods on the scheduler itself, so that a subclass's own are traced too."""

    def __init__(self, host: Host, scheduler: Any) -> None:
        if (earlier := tracer_of(scheduler)) is not None:
            earlier.detach()
        name = model_id(compat.model_name(scheduler))
        model = TracedModel(host, name, "vllm", runtime_version=compat.version())
        self._engine = TracedEngine(
            model,
            "vllm",
            why_no_jobs="vLLM's model is compiled and replayed as a whole, so it is left alone",
            is_remote=compat.has_remote_workers(scheduler),
        )
        self._scheduler = scheduler
        self._in_flight: deque[tuple[object, Step]] = deque()
        self._is_attached = True
        add, schedule, update, free = (getattr(scheduler, n) for n in compat.SCHEDULER_METHODS)
        wrappers: tuple[object, ...] = (
            self._before(add, self._add_request),
            self._beginning_step(schedule),
            self._before(update, self._end_step),
            self._before(free, self._end_request),
        )
        self._members = dict(zip(compat.SCHEDULER_METHODS, wrappers, strict=True))
        self._members[_ATTRIBUTE] = self
        vars(scheduler).update(self._members)

    def detach(self) -> None:
        """Stop tracing. A wrapper that another tool has wrapped in turn stays, and does nothing."""
        self._is_attached = False
        members = vars(self._scheduler)
        for name, ours in self._members.items():
            if members.get(name) is ours:
                del members[name]
        self.end_steps(None)
        self._engine.end_open_requests()

    def end_all(self, error: BaseException | None = None) -> None:
        """End every step and request, because the engine has failed or is shutting down."""
        self.end_steps(error)
        try:
            for id, written in compat.read_progress(self._scheduler):
                self._engine.end_request(id, written, "abort" if error is None else "error", error)
        except Exception:
            self._give_up()

    def end_steps(self, error: BaseException | None) -> None:
        while self._in_flight:
            self._in_flight.popleft()[1].end(error)

    def _give_up(self) -> None:
        reraise_signal_exception()
        message = "otel-infer has stopped tracing vLLM %s, whose scheduler it does not recognise"
        logger.warning(message, compat.version(), exc_info=True)
        self.detach()

    def _before(self, call: Any, report: Callable[[Any], None]) -> Callable[..., Any]:
        """Return a wrapper that reports the call's first argument, and then makes the call."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if self._is_attached:
                    report(args[0] if args else next(iter(kwargs.values())))
            except Exception:
                self._give_up()
            return call(*args, **kwargs)

        return wrapper

    def _beginning_step(self, schedule: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            output = schedule(*args, **kwargs)
            try:
                if not self._is_attached:
                    return output
                tokens, cached, admitted, preempted = compat.read_step(self._scheduler, output)
                if tokens or preempted:
                    step = self._engine.step(tokens, cached, admitted=admitted, preempted=preempted)
                    self._in_flight.append((output, step))
                    if len(self._in_flight) > _MAX_STEPS_IN_FLIGHT:
                        raise LookupError("its steps do not end in the order in which they began")
                    step.begin()
            except Exception:
                self._give_up()
            return output

        return wrapper

    def _add_request(self, request: Any) -> None:
        if (arrival := compat.read_arrival(request)) is not None:
            id, prompt_tokens, arrived_at, headers = arrival
            # It has waited in the front end, and for the step that was under way.
            waited_ns = round(max(0, time.time() - arrived_at) * 1e9)
            arrived_ns = max(0, time.monotonic_ns() - waited_ns)
            context = context_of(headers)
            self._engine.add_request(id, prompt_tokens, context=context, arrived_ns=arrived_ns)

    def _end_request(self, request: Any) -> None:
        self._engine.end_request(*compat.read_end(request))

    def _end_step(self, output: Any) -> None:
        in_flight = self._in_flight
        if in_flight and in_flight[0][0] is output:  # One that computes nothing is not among them.
            in_flight.popleft()[1].end()
