"""One call of an instrumented session: its run, its nodes, and perhaps its profile."""

import contextvars
import os
import threading
from dataclasses import replace
from typing import Any, Final

import onnxruntime

from otel_infer._adapters import Host, RunRequest, TimedJobs, current_run, insisting
from otel_infer._runtimes.onnxruntime import profile
from otel_infer._runtimes.onnxruntime.access import Access
from otel_infer._runtimes.onnxruntime.nodes import Nodes, Recorded, Tap
from otel_infer._runtimes.onnxruntime.placing import place_nodes
from otel_infer._runtimes.onnxruntime.run_profiles import RunProfile, RunProfiler, is_profiling
from otel_infer._runtimes.onnxruntime.signatures import Signature
from otel_infer._util.interrupts import pass_on_interruption
from otel_infer._util.log import warn

_MOST_PROFILES_WAITING: Final = 32
_MOST_RUNS_WAITING: Final = 256

# The calls under way that were given RunOptions, which their callers may share.
_with_options: Final[set["Call"]] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_with_options.clear)


class TracedModel:
    def __init__(self, host: Host, name: str, access: Access) -> None:
        self.host = host
        self.name = name
        self.hook = access.hook
        self.profiler = RunProfiler(name, access.switch) if access.switch else None
        self.subclassed = False  # whether code of the user's stands between us and the runtime
        self.session_profiles = False  # while the session's own profiler is on
        self._nodes: Nodes | None = None
        slows = access.hook is None
        self._with_jobs = RunRequest.of_adapter(
            name, profile.RUNTIME, detail_slows=slows, jobs_are_cheap=not slows
        )
        self._without_jobs = replace(self._with_jobs, has_jobs=False)

    @property
    def is_running(self) -> bool:
        """Whether the caller is directly within a run of this model."""
        run = current_run()
        return run is not None and run.request.described is self._with_jobs.described

    def request(self, options: Any) -> RunRequest:
        # The layout is proven only for the class itself.
        known = options is None or type(options) is onnxruntime.RunOptions
        has_jobs = known and (self.hook is not None or self.can_profile(options))
        return self._with_jobs if has_jobs else self._without_jobs

    def can_profile(self, options: Any) -> bool:
        if self.profiler is None or self.session_profiles:
            return False
        has_room = self.host.backlog.has_room(_MOST_PROFILES_WAITING)
        return has_room and self.profiler.can_profile(options)

    def nodes_of(self, session: Any) -> Nodes | None:
        nodes = self._nodes
        if self.hook is not None and (nodes is None or nodes.session() is not session._sess):
            nodes = self._nodes = Nodes(self.hook, session, self.name)
        return nodes


class Call:
    """`begin`, run with `options`, then `end`, which may be on another thread."""

    _nodes: Nodes | None = None
    _signature: Signature = None
    _tap: Tap | None = None
    _profile: RunProfile | None = None
    _overlapped = _beside_profile = _handed_over = False

    def __init__(
        self, model: TracedModel, options: Any, blocking: bool = True, copies_options: bool = False
    ) -> None:
        self.options = self._theirs = options
        self._model = model
        self._blocking = blocking
        self._copies_options = copies_options
        # No thread waits for an asynchronous run, so only its options tell it from another.
        self._is_shared = not blocking and options is not None
        self._may_mix_runs = self._is_shared or model.subclassed
        self._run = model.host.run(model.request(options))

    def begin(self, session: Any, signature: Signature) -> None:
        run, model = self._run, self._model
        run.target, run.shapes, theirs = id(session), signature, self._theirs
        run.prepare()
        try:
            if theirs is not None and run.request.has_jobs:
                self._join_sharers()
            if model.session_profiles or (theirs is not None and is_profiling(theirs)):
                run.mark_profiled()
            if run.takes_jobs and run.request.has_jobs:
                self._listen(session)
        except Exception:
            warn("the nodes of a run of %r cannot be recorded", model.name, traceback=True)
        run.start()

    def _join_sharers(self) -> None:
        _with_options.add(self)
        for call in self._sharers():
            self._overlapped = call._overlapped = True

    def _sharers(self) -> list["Call"]:
        others = _with_options - {self}
        return [call for call in others if call._theirs is self._theirs]

    def _listen(self, session: Any) -> None:
        run, model = self._run, self._model
        profiles = run.detailed
        # Otherwise its thread tells it from other runs, and making options takes time.
        if self.options is None and (model.subclassed or not self._blocking):
            self.options = onnxruntime.RunOptions()
        if nodes := model.nodes_of(session):
            self._nodes = nodes
            if self._theirs is None or not nodes.takes_adapters:
                self._signature = run.shapes
            self._tap = nodes.tap(None if self._copies_options else self.options, self._blocking)
            if not self._may_mix_runs:
                run.watch_buffer(self._tap.buffer, nodes.name_of, needs_gil=False)
            profiles = (
                (run.detailed or run.tentative)
                and (self._blocking or not self._overlapped)
                and not nodes.schedule.is_content(self._signature)
                and model.can_profile(self._theirs)
                and nodes.schedule.take_turn(self._signature, run.detailed)
            )
        if profiles and model.profiler is not None:
            self.options = self.options or onnxruntime.RunOptions()
            self._profile = model.profiler.start(self.options)
            if self._profile is not None:
                run.mark_profiled()
                # ONNX Runtime may not have read their options yet.
                for call in self._sharers():
                    call._beside_profile = True
            elif nodes is not None:
                nodes.schedule.turn_ended(self._signature, failed=False)

    @insisting
    def end(self, error: BaseException | None) -> None:
        run = self._run
        if self._beside_profile:
            run.mark_profiled()
        run.stop(error)
        try:
            self._collect(error)
        except Exception:
            warn("the nodes of a run of %r could not be read", self._model.name, traceback=True)
        if not self._handed_over:
            run.finish()

    def _collect(self, error: BaseException | None) -> None:
        """Hands the run over to a worker if there is a profile to read, or a job to make."""
        if self._handed_over:
            return
        model, nodes, signature = self._model, self._nodes, self._signature
        _with_options.discard(self)
        if self._profile is not None:
            self._profile.stop(borrowed=self._theirs is not None)
        recorded = self._recorded(failed=error is not None)
        if recorded is None and self._profile is None:
            return
        if nodes is not None and recorded is not None and self._profile is None:
            jobs = nodes.known_jobs(signature, recorded)
            waits = jobs is None and (nodes.schedule.under_way or not nodes.has_met(recorded))
            if not (waits and model.host.backlog.has_room(_MOST_RUNS_WAITING)):
                recorded.give_to(self._run, jobs or nodes.jobs(signature, recorded), error)
                return
        if nodes is not None and self._profile is not None:
            nodes.schedule.under_way.add(self)
        # A copy, because the exception's frames hold the caller's tensors.
        failure = None if error is None else _without_frames(error)
        model.host.backlog.submit(lambda properly: self._complete(recorded, failure, properly))
        self._handed_over = True

    def _recorded(self, failed: bool) -> Recorded | None:
        """None if nobody wants the nodes, or they cannot be trusted."""
        nodes, tap, self._tap = self._nodes, self._tap, None
        if nodes is None or tap is None:
            return None
        nodes.schedule.saw(self._signature, tap.close(), failed)
        # A provider that fails has the session made again in mid-run, at addresses that may repeat.
        if not (self._run.takes_jobs or self._profile) or nodes.session() is None:
            return None
        recorded = tap.read()
        is_shared = self._is_shared
        if not self._may_mix_runs:
            return recorded
        if not (is_shared and self._overlapped) and nodes.is_one_graph(recorded, once=is_shared):
            return recorded
        warn(
            "a run of %r has no job spans, as its nodes cannot be told from another's:"
            " is one RunOptions shared by two sessions, or by calls of run_async?",
            self._model.name,
        )
        return None

    def _complete(
        self, recorded: Recorded | None, error: BaseException | None, properly: bool
    ) -> None:
        run, nodes, profiler, profiled = self._run, self._nodes, self._model.profiler, None
        written, self._profile = self._profile, None
        try:
            if written is not None and profiler is not None:
                longest_ns = run.end_ns - run.start_ns
                profiled = profiler.take(written, longest_ns, properly, succeeded=error is None)
                if written.lost and self._model.hook is None:
                    run.add_jobs(TimedJobs((), b"", (), dropped=profiler.usual_nodes))
            if self._model.hook is None:
                place_nodes(run, profiled, None, error)
            elif nodes is not None and recorded is not None:
                recorded.give_to(run, nodes.learn(self._signature, recorded, profiled), error)
        finally:
            if nodes is not None and written is not None:
                nodes.schedule.turn_ended(self._signature, failed=error is not None)
                nodes.schedule.under_way.discard(self)
            run.finish()


class AsyncCall:
    """A call that ends in a callback. Its run is current in a context of its own."""

    def __init__(self, model: TracedModel, options: Any) -> None:
        self._context = contextvars.copy_context()
        self._turns = threading.Lock()
        self._call = self._context.run(Call, model, options, blocking=False)

    def begin(self, session: Any, signature: Signature) -> None:
        self._context.run(self._call.begin, session, signature)
        self.options = self._call.options

    def end(self, error: BaseException | None) -> None:
        # A signal can make the caller end it too, just as the callback does.
        if self._turns.acquire(blocking=False):
            self._context.run(self._call.end, error)


def _without_frames(error: BaseException) -> BaseException:
    try:
        return type(error)(*error.args)
    except Exception:
        pass_on_interruption()
        return error
