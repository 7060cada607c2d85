"""Without the step hook, gives a run that has stopped the jobs that its profile tells of."""

from otel_infer._adapters import Run, TimedJobs, error_message
from otel_infer._model import attributes as names
from otel_infer._model.records import ENTRY
from otel_infer._runtimes.onnxruntime.profile import ProfiledRun, thread_named


def place_nodes(
    run: Run, profiled: ProfiledRun | None, origin_unix_ns: int | None, error: BaseException | None
) -> None:
    """`origin_unix_ns` is the zero of the profile's clock, where that is known."""
    if profiled is None or not profiled.nodes:
        return
    last_end = max(profiled.end, profiled.nodes[-1][1])
    earliest, latest = run.start_ns - profiled.start, run.end_ns - last_end
    origin = None if origin_unix_ns is None else origin_unix_ns - run.wall_offset_ns
    if origin is None or not earliest <= origin <= latest:
        origin = earliest  # ONNX Runtime does far less before its clock starts than after.
        run.set_attribute(names.ESTIMATED_START, True)
    places = {id: n for n, id in enumerate(dict.fromkeys(node[2] for node in profiled.nodes))}
    entries = b"".join(
        ENTRY.pack(origin + start, origin + end, parent, places[thread_id])
        for start, end, thread_id, _, parent in profiled.nodes
    )
    threads = tuple(run.thread if id == profiled.thread_id else thread_named(id) for id in places)
    failed = {}
    if error is not None:
        failed = dict.fromkeys(profiled.failed_nodes(error_message(error)), error)
    jobs = tuple(node[3] for node in profiled.nodes)
    run.add_jobs(TimedJobs(jobs, entries, threads, failed))
