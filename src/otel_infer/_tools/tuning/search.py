"""Measures each variant against the model as it was given, within a time limit.

The two take turns in processes of their own, so that a change in the machine's speed hits both.
"""

import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from otel_infer._tools.profiling.contention import ContentionMeter
from otel_infer._tools.profiling.loading import LoadOptions
from otel_infer._tools.tuning import variants
from otel_infer._tools.tuning.outputs import difference
from otel_infer._tools.tuning.results import MIN_ROUNDS, Outcome, Timing, Tuning
from otel_infer._tools.tuning.variants import Variant
from otel_infer._tools.tuning.worker import Loaded, Request

_ROUNDS: Final = 11
_CONFIRMATIONS: Final = 2
_TURN_SECONDS: Final = 0.1
_PLAINLY_SLOWER: Final = 0.9
_LONG_RUN_NS: Final = 300_000_000
_MAX_REASON_LENGTH: Final = 300
_WORKER: Final = "from otel_infer._tools.tuning.worker import main; main()"
_OUT_OF_TIME: Final = "it ran out of time (see --time-limit)"


class _WorkerError(Exception):
    """A worker failed, crashed or ran out of time. The message says which."""


class _Worker:
    """The parent's end of one variant's process."""

    def __init__(self, process: subprocess.Popen[bytes], connection: Any) -> None:
        self.process, self._connection = process, connection
        self.problem = ""

    def receive(self, deadline: float) -> Any:
        try:
            is_ready = self._connection.poll(max(0, deadline - time.monotonic()))
            reply = self._connection.recv() if is_ready else _OUT_OF_TIME
        except (EOFError, OSError):
            reply = self._how_it_ended()
        if isinstance(reply, str):
            self.problem = reply[:_MAX_REASON_LENGTH]
            raise _WorkerError(self.problem)
        return reply

    def take_turn(self, deadline: float) -> Timing:
        with suppress(OSError):  # `receive` will say why.
            self._connection.send(_TURN_SECONDS)
        timing: Timing = self.receive(deadline)
        return timing

    def _how_it_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        if (status := self.process.returncode or 0) < 0:
            return f"it crashed ({signal.strsignal(-status)})"
        return f"its process ended with status {status}"


@contextmanager
def _started(request: Request) -> Iterator[_Worker]:
    """Start a worker. Afterwards end it with its children, and delete all that they wrote."""
    ours, theirs = multiprocessing.Pipe()
    scratch = tempfile.TemporaryDirectory(prefix="otel-infer-", ignore_cleanup_errors=True)
    with ours, theirs, scratch as folder:
        (file := Path(folder, "request")).write_bytes(pickle.dumps(request))
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER, file, str(theirs.fileno())],
            env={**os.environ, "TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        try:
            theirs.close()
            yield _Worker(process, ours)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class _Search:
    def __init__(
        self, base: Variant, options: LoadOptions, feeds: Mapping[str, Any], seconds: float
    ) -> None:
        self._base, self._options, self._feeds = base, options, feeds
        self._shapes = {name: array.shape for name, array in feeds.items()}
        self._deadline = time.monotonic() + seconds
        self._load_seconds = 0.0
        self._precisions: dict[Variant, str | None] = {}  # that their runtimes chose
        self._tuning = Tuning()

    def run(self, announce: Callable[[str], None]) -> Tuning:
        base, tuning = self._base, self._tuning
        queue = variants.candidates(base, self._options)
        with ExitStack() as stack:
            announce("Tuning: measuring the noise, with the model against itself")
            try:
                started, given = time.monotonic(), stack.enter_context(self._start(base))
                loaded: Loaded = given.receive(self._deadline)
            except _WorkerError as error:
                return Tuning(problem=str(error))
            self._load_seconds = time.monotonic() - started
            self._precisions[base] = tuning.precision = loaded.precision
            tuning.control = self._measure(base, given, loaded)
            if tuning.control.problem:
                return Tuning(problem=tuning.control.problem)
            for step, variant in self._steps(queue):
                if given.problem or self._remaining() < self._load_seconds:
                    tuning.untried.append(variant.title(base))
                    continue
                announce(f"Tuning {step}: {variant.title(base)}, {self._remaining():.0f} s left")
                tuning.outcomes.append(outcome := self._measure(variant, given, loaded))
                outcome.is_combination = variant not in queue
            self._confirm(given, loaded, announce)
            if given.problem != _OUT_OF_TIME:
                tuning.problem = given.problem
        return tuning

    def _steps(self, queue: Sequence[Variant]) -> Iterator[tuple[str, Variant]]:
        """Yield the variants to measure, and last the best with the other changes that helped."""
        for number, variant in enumerate(queue, 1):
            chosen = self._precisions.get(replace(variant, precision=None))
            if variant.precision is None or variant.precision != chosen:
                yield f"{number} of {len(queue)}", variant
        if not (faster := [outcome.variant for outcome in self._tuning.faster()]):
            return
        best = faster[0]
        changes: dict[str, Any] = {}
        for variant in reversed(faster):
            own = variant.changes(self._base)
            if variant.runtime == best.runtime or own.keys() == {"threads"}:
                changes |= own
        if best.runtime != self._base.runtime:
            changes["precision"] = best.precision
        if (combined := replace(self._base, **changes)) not in queue:
            yield "the best together", combined

    def _confirm(self, given: _Worker, expected: Loaded, announce: Callable[[str], None]) -> None:
        """Measure the faster ones again, as speed-ups vary with the process and the moment."""
        for outcome in self._tuning.faster() * _CONFIRMATIONS:
            if given.problem or self._remaining() < 2 * outcome.seconds:
                continue
            announce(f"Tuning: confirming {outcome.title}, {self._remaining():.0f} s left")
            again = self._measure(outcome.variant, given, expected)
            outcome.rounds += again.rounds
            if again.problem not in (_OUT_OF_TIME, given.problem):
                outcome.problem = again.problem

    def _remaining(self) -> float:
        return self._deadline - time.monotonic()

    def _options_for(self, variant: Variant) -> LoadOptions:
        is_other = variant.runtime != self._base.runtime
        return self._options._replace(providers=()) if is_other else self._options

    def _start(self, variant: Variant) -> AbstractContextManager[_Worker]:
        options = self._options_for(variant)
        program = variants.program(variant, options, self._shapes)
        seconds = math.ceil(max(0, self._remaining())) + 5
        return _started(Request(variant.runtime, options, program, self._feeds, seconds))

    def _measure(self, variant: Variant, given: _Worker, expected: Loaded) -> Outcome:
        code = variants.code(variant, self._base, self._options_for(variant), self._shapes)
        outcome = Outcome(variant, variant.title(self._base), code)
        # One that hangs must leave time for the others.
        allowance = max(self._remaining() / 2, 4 * self._load_seconds)
        deadline = min(self._deadline, (started := time.monotonic()) + allowance)
        with self._start(variant) as worker:
            try:
                loaded: Loaded = worker.receive(deadline)
                outcome.difference = difference(expected.outputs, loaded.outputs)
                self._precisions[variant] = loaded.precision
                if loaded.precision:
                    shown = replace(variant, precision=loaded.precision)
                    is_new = variant.precision or variant.runtime != self._base.runtime
                    outcome.title = (shown if is_new else variant).title(self._base)
                self._take_turns(outcome, given, worker, deadline)
            except _WorkerError as error:
                if str(error) != _OUT_OF_TIME or len(outcome.rounds) < MIN_ROUNDS:
                    outcome.problem = str(error)
        outcome.seconds = time.monotonic() - started
        return outcome

    def _take_turns(self, outcome: Outcome, given: _Worker, other: _Worker, until: float) -> None:
        other.take_turn(until)  # to warm it up
        meter = ContentionMeter([given.process.pid, other.process.pid])
        for _ in range(_ROUNDS):
            outcome.rounds.append((given.take_turn(self._deadline), other.take_turn(until)))
            # The time is better spent on other variants if this one is slower, or a run is long.
            is_enough = max(outcome.ratios) < _PLAINLY_SLOWER or outcome.run_ns > _LONG_RUN_NS
            if is_enough and len(outcome.rounds) >= MIN_ROUNDS:
                break
        self._tuning.contention = meter.busy() or self._tuning.contention


def tune(
    runtime: str,
    options: LoadOptions,
    feeds: Mapping[str, Any],
    seconds: float,
    announce: Callable[[str], None],
) -> Tuning:
    """Try the variants of a model for at most `seconds`, and `announce` each one as it begins."""
    return _Search(Variant.given(runtime, options), options, feeds, seconds).run(announce)
