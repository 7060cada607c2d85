"""Gives a run that has ended the jobs that its profile tells of."""

from otel_infer import _attributes as names
from otel_infer._observers.failures import error_message
from otel_infer._observers.spans import SpanObserver
from otel_infer._run import Run
from otel_infer._runtimes.onnxruntime.profile import ProfiledRun
from otel_infer._threads import Thread


def complete_run(
    run: Run, profiled: ProfiledRun | None, origin_unix_ns: int | None, error: BaseException | None
) -> None:
    """`origin_unix_ns` is the zero of the profile's clock, where that is known."""
    spans = run._spans
    if spans is None or profiled is None or not (profiled.nodes or profiled.skimmed):
        run._complete({})
        return
    last_end = max(profiled.end, profiled.nodes[-1][1]) if profiled.nodes else profiled.end
    earliest, latest = spans.start_ns - profiled.start, spans.end_ns - last_end
    origin = None if origin_unix_ns is None else origin_unix_ns - spans.wall_offset_ns
    estimated = origin is None or not earliest <= origin <= latest
    if origin is None or estimated:
        origin = earliest  # ONNX Runtime does far less before its clock starts than after.
    if profiled.skimmed:
        spans.jobs.recorder.add_skimmed(*profiled.skimmed, origin, spans.thread)
    else:
        _add_nodes(run, spans, profiled, origin, error)
    run._complete({names.ESTIMATED_START: True} if estimated else {})


def _add_nodes(
    run: Run, spans: SpanObserver, profiled: ProfiledRun, origin: int, error: BaseException | None
) -> None:
    failed = profiled.failed_nodes(error_message(error)) if error is not None else ()
    threads = {profiled.thread_id: spans.thread}
    for thread_id in {node[2] for node in profiled.nodes} - {profiled.thread_id}:
        threads[thread_id] = Thread(thread_id, f"onnxruntime {thread_id}")
    # The run has no other jobs, so a node's index is its handle.
    add, plain = spans.jobs.recorder.add, not (failed or run._subject.observers)
    for index, (start, end, thread_id, job, parent) in enumerate(profiled.nodes):
        if plain:
            add(job, origin + start, origin + end, parent, threads[thread_id])
        else:
            own_error = error if index in failed else None
            run._record(job, origin + start, origin + end, parent, own_error, threads[thread_id])
