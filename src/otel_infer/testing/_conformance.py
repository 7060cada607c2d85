"""The tests that every adapter must pass, as a base class. It imports no test framework."""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final
from unittest.mock import patch

from opentelemetry import context as context_api

from otel_infer._model import attributes as names
from otel_infer._setup.telemetry import configure
from otel_infer.testing._capture import Capture, capture

_NAME: Final = "subject"
_RUN: Final = f"infer {_NAME}"
_THREADS: Final = 4
_CALLS_PER_THREAD: Final = 5
_WAIT_SECONDS: Final = 60


class AdapterConformance:
    """Tests for an adapter. Subclass it where pytest collects it, under a name such as `TestMine`.

    Give it `make_model`, `call` and `call_wrongly`. The model must have at least one job, and the
    same jobs and outputs at each call.
    """

    # Whether threads may call one model at once. Otherwise each thread gets its own.
    threads_share_a_model = True

    def make_model(self) -> Any:
        """Return a new object for `Telemetry.instrument`."""
        raise NotImplementedError

    def call(self, model: Any) -> Any:
        """Run the model once, and return its outputs."""
        raise NotImplementedError

    def call_wrongly(self, model: Any) -> Any:
        """Run the model so that the runtime raises, and can be called again afterwards."""
        raise NotImplementedError

    def fingerprint(self, outputs: Any) -> object:
        """Return a value that is equal only for the very same outputs."""
        return pickle.dumps(outputs)

    def test_outputs_are_unchanged(self) -> None:
        expected = self._outputs(self.make_model())
        with capture() as captured:
            model = self._instrumented(captured)
            actual = [self._outputs(model) for _ in range(3)]
        _expect(actual == [expected] * 3, "the outputs changed", captured)
        _expect(len(_traces(captured)) == 3, "each call must be one run", captured)

    def test_jobs_lie_within_their_run_and_it_within_the_request(self) -> None:
        with capture() as captured:
            self._request(captured, self._instrumented(captured))
        (jobs,) = _jobs_of_requests(captured, 1)
        _expect(bool(jobs), "the run has no jobs", captured)
        has_runtime = names.RUNTIME_NAME in (captured.span(_RUN).attributes or {})
        _expect(has_runtime, "the run does not name its runtime", captured)

    def test_a_failure_reaches_the_caller_and_marks_the_run(self) -> None:
        expected = _raised_by(lambda: self.call_wrongly(self.make_model()))
        with capture() as captured:
            model, before = self._instrumented(captured), context_api.get_current()
            actual = _raised_by(lambda: self.call_wrongly(model))
            _expect(type(actual) is type(expected), f"{expected!r} became {actual!r}", captured)
            _expect(context_api.get_current() is before, "the run stayed current", captured)
            _expect(not captured.span(_RUN).status.is_ok, "the run is not marked", captured)
            captured.clear()
            self._request(captured, model)
        _expect(bool(_jobs_of_requests(captured, 1)[0]), "the next run has no jobs", captured)

    def test_threads_keep_their_jobs_apart(self) -> None:
        expected, barrier = self._outputs(self.make_model()), threading.Barrier(_THREADS)

        def serve(model: Any) -> list[object]:
            barrier.wait(_WAIT_SECONDS)
            return [self._request(captured, model) for _ in range(_CALLS_PER_THREAD)]

        with capture() as captured, ThreadPoolExecutor(_THREADS) as pool:
            count = 1 if self.threads_share_a_model else _THREADS
            models = [self._instrumented(captured) for _ in range(count)]
            self._request(captured, models[0])
            (alone,) = _jobs_of_requests(captured, 1)
            captured.clear()
            served = pool.map(serve, models * (_THREADS // count))
            same = all(actual == expected for outputs in served for actual in outputs)
        _expect(same, "the outputs changed", captured)
        traces = _jobs_of_requests(captured, _THREADS * _CALLS_PER_THREAD)
        _expect(all(jobs == alone for jobs in traces), "a run has another's jobs", captured)

    def test_instrumenting_again_replaces_the_first(self) -> None:
        with capture() as first, capture() as second:
            model = self._instrumented(first)
            self._request(first, model)
            once = _jobs_of_requests(first, 1)
            first.clear()
            self._request(second, second.telemetry.instrument(model, name=_NAME))
        _expect(not first.spans, "the first telemetry still hears of it", first)
        _expect(_jobs_of_requests(second, 1) == once, "the jobs differ", second)

    def test_uninstrument_undoes_it(self) -> None:
        model = self.make_model()
        cls, expected = type(model), self._outputs(model)
        with capture() as captured:
            captured.telemetry.uninstrument(model)  # There is nothing to undo yet.
            self.call(captured.telemetry.instrument(model, name=_NAME))
            captured.telemetry.uninstrument(model)
            captured.clear()
            _expect(self._outputs(model) == expected, "the outputs changed", captured)
            _expect(type(model) is cls and not captured.spans, "it is still traced", captured)
            self._request(captured, captured.telemetry.instrument(model, name=_NAME))
        _expect(bool(_jobs_of_requests(captured, 1)[0]), "it cannot be traced again", captured)

    def test_nothing_is_traced_while_switched_off(self) -> None:
        expected = self._outputs(self.make_model())
        with patch.dict(os.environ, OTEL_SDK_DISABLED="true"):
            disabled = configure()
        with disabled, capture() as captured:
            actual = [self._outputs(disabled.instrument(self.make_model()))]
            model = self._instrumented(captured)
            suppressed = context_api.set_value(context_api._SUPPRESS_INSTRUMENTATION_KEY, True)
            token = context_api.attach(suppressed)
            try:
                actual.append(self._outputs(model))
            finally:
                context_api.detach(token)
        actual.append(self._outputs(model))  # Its telemetry has been shut down.
        _expect(actual == [expected] * 3, "the outputs changed", captured)
        runs = [span for span in captured.spans if span.name == _RUN]
        _expect(len(runs) <= 1, "a run was traced while instrumentation was suppressed", captured)

    def _instrumented(self, captured: Capture) -> Any:
        return captured.telemetry.instrument(self.make_model(), name=_NAME)

    def _outputs(self, model: Any) -> object:
        return self.fingerprint(self.call(model))

    def _request(self, captured: Capture, model: Any) -> object:
        with captured.tracer.start_as_current_span("request"):
            return self._outputs(model)


def _expect(condition: bool, message: str, captured: Capture) -> None:
    if not condition:
        raise AssertionError(f"{message}:\n{captured.tree()[:2000]}")


def _raised_by(call: Callable[[], object]) -> Exception:
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("call_wrongly raised nothing")


def _traces(captured: Capture) -> list[list[Any]]:
    by_id: dict[int, list[Any]] = {}
    for span in captured.spans:
        by_id.setdefault(span.context.trace_id if span.context else 0, []).append(span)
    return list(by_id.values())


def _jobs_of_requests(captured: Capture, count: int) -> list[Counter[str]]:
    """Check that each trace is a request, a run and its jobs, and count each one's job names."""
    traces, job_names = _traces(captured), []
    _expect(len(traces) == count, f"there must be {count} traces", captured)
    for spans in traces:
        by_id = {span.context.span_id: span for span in spans}
        _expect([span.name for span in spans].count(_RUN) == 1, "one run is wanted", captured)
        for span in (span for span in spans if span.name != "request"):
            parent = by_id.get(span.parent.span_id) if span.parent else None
            if parent is None or (parent.name == "request") != (span.name == _RUN):
                raise AssertionError(f"{span.name!r} has the wrong parent:\n{captured.tree()}")
            within = span.name == _RUN or (
                parent.start_time <= span.start_time <= span.end_time <= parent.end_time
            )
            _expect(within, f"{span.name!r} does not lie within its parent", captured)
            _expect(span.status.is_ok, f"{span.name!r} failed", captured)
        job_names.append(Counter(span.name for span in spans if span.name not in ("request", _RUN)))
    return job_names
