"""The findings, which say why a model is slow all the time, and what to change.

To add one, write a rule and put it in `RULES`. A rule is given the model's `Traffic` and whether
its finding holds already. It then asks for less, so that a model near a threshold does not flap.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Final, NamedTuple

from otel_infer._core.fallback import Vitals
from otel_infer._model import symptoms
from otel_infer._model.jobs import Job
from otel_infer._util.text import counted, duration
from otel_infer._verdict.baseline import RECENT_RUNS
from otel_infer._verdict.evidence import Observed, cpu_of_others, fills_cores
from otel_infer._verdict.pauses import most_time_without_core
from otel_infer._verdict.reference import SLOWER, Circumstances, Reference
from otel_infer._verdict.repeats import Repeats
from otel_infer._verdict.traffic import (
    MIN_BEGUN_ALONE,
    JobSample,
    Traffic,
    medians_by_part,
)

_MIN_COST_NS: Final = 200_000  # in each run. Less is not worth anybody's time.
_MIN_BLOCKING_NS: Final = 5_000_000
_MIN_LONG_WINDOW: Final = RECENT_RUNS * 3 // 4  # for what a busy moment could imitate
_MIN_PAUSE_NS: Final = 5_000_000
_MAX_WANDERING: Final = 1.5
_MAX_WANDERING_NS: Final = 60 * 10**9
_MIN_CONTEXT: Final = 32
_MAX_JOBS_NAMED: Final = 3


@dataclass(frozen=True, slots=True)
class Finding:
    """A lasting reason why a model is slow. `kind` is a fixed word, and the rest is for people."""

    model: str
    kind: str
    explanation: str
    remedy: str


class Advice(NamedTuple):
    explanation: str
    remedy: str


_THREAD_SETTINGS: Final[Mapping[str | None, str]] = {
    "onnxruntime": "set SessionOptions.intra_op_num_threads = {}",
    "pytorch": "call torch.set_num_threads({})",
    "openvino": 'give compile_model {{"INFERENCE_NUM_THREADS": {}}}',
    "litert": "make the Interpreter with num_threads={}",
}
_DENORMAL_SETTINGS: Final[Mapping[str | None, str]] = {
    "onnxruntime": 'call add_session_config_entry("session.set_denormal_as_zero", "1")',
    "pytorch": "call torch.set_flush_denormal(True) on each thread that runs the model",
    "openvino": 'give compile_model {"CPU_DENORMALS_OPTIMIZATION": "YES"}',
}
_NO_SPINNING: Final = (
    'In ONNX Runtime, call add_session_config_entry("session.intra_op.allow_spinning", "0") on the'
    " options of every session. For PyTorch, set OMP_WAIT_POLICY=PASSIVE."
)


def _set_threads(traffic: Traffic, count: float) -> str:
    setting = _THREAD_SETTINGS.get(traffic.deployment.runtime, "set the runtime's threads to {}")
    return setting.format(max(1, int(count)))


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _quoted(name: str) -> str:
    return repr(name[:200])


def _changes(before: Circumstances, now: Circumstances) -> Iterator[Advice]:
    """Yield what else has changed since the reference, with how to undo it."""
    if before.version != now.version and now.version and before.version:
        change = f"the model's version has changed from {before.version} to {now.version}"
        yield Advice(change, f"go back to version {before.version}")
    if before.threads != now.threads and now.threads and before.threads:
        yield Advice(f"its threads have changed from {before.threads} to {now.threads}", "")
    if now.concurrency > 1.3 * before.concurrency:
        change = f"the concurrency has risen from {before.concurrency:.1f} to {now.concurrency:.1f}"
        most = counted(max(1, round(before.concurrency)))
        yield Advice(change, f"allow only {most} at a time in each process, and add replicas")
    if now.has_denormals and not before.has_denormals:
        yield Advice("they now compute with subnormal numbers", "flush subnormal numbers to zero")


def _moved_jobs(
    before: Mapping[str, float], now: Mapping[str, float], ratio: float, reference_ns: float
) -> list[str]:
    """Describe the jobs that hold much of a slowdown, and that slowed far more than the rest."""
    moved: list[str] = []
    explained = 0.0
    for name in sorted(now, key=lambda name: before.get(name, 0) - now[name] * ratio):
        old, new = before.get(name, 0), now[name] * ratio
        others = max(1, (ratio - new) / (1 - old)) if old < 0.95 else 1
        if new - old < 0.2 * (ratio - 1) or len(moved) == _MAX_JOBS_NAMED:
            break
        if new > 1.2 * others * old:
            what = f"the job {_quoted(name)}" if name else "the time outside its jobs"
            then = duration(old * reference_ns) if old else "next to nothing"
            moved.append(f"{what} takes {duration(new * reference_ns)} against {then}")
            explained += new - old
    # One hiccup lifts a job's share for a while, so together they must hold most of it.
    return moved if explained > 0.6 * (ratio - 1) else []


def _may_be_no_fault(reference: Reference, now: Circumstances, ratio: float, holds: bool) -> bool:
    """Say whether a slowdown for which there is no other evidence is one that any model has."""
    # Any run is slower after a pause, so quiet traffic is not compared with a warm-up loop.
    gap_ns = reference.circumstances.gap_ns if reference.circumstances else 0
    if now.gap_ns > max(_MIN_PAUSE_NS, 5 * gap_ns) and ratio < 2:
        return True
    # The speed of a shared machine wanders by this much, for seconds at a time.
    return not holds and ratio < _MAX_WANDERING and reference.slower_for_ns < _MAX_WANDERING_NS


def _share_in_run_queue(runs: list[Observed]) -> float:
    """Return the usual share of a run that is a wait for a core, in those that count for speed."""
    shares = [1 - run.unqueued_ns / run.duration_ns for run in runs if not run.met_by_chance]
    return median(shares or [0])


def slower(traffic: Traffic, holds: bool) -> Advice | None:
    for step, reference in traffic.references.items():
        before, fit = reference.circumstances, reference.fit
        if not (before and fit) or len(reference.ratios) < _MIN_LONG_WINDOW:
            continue
        levels = medians_by_part(reference.ratios)
        lasts = holds and traffic.still_costs("slower", step, max(levels[1:]) - 1, (SLOWER - 1) / 2)
        is_slower = lasts or min(levels) >= SLOWER
        if not (is_slower and (runs := [run for run in traffic.runs if run.sample.step == step])):
            continue
        size = sorted(run.sample.size for run in runs)[len(runs) // 2]
        ratio, reference_ns = levels[-1], fit.typical(size)
        if not lasts and (ratio - 1) * reference_ns < _MIN_COST_NS:
            continue
        ratio = ratio if ratio >= SLOWER else max(levels)
        now = traffic.circumstances(step)
        old, new = (one.shares.get(size.bit_length()) for one in (before, now))
        # A wait for a core falls in any job, and says nothing of that one.
        if 2 * _share_in_run_queue(runs) > 1 - 1 / ratio:
            new = None
        clauses = _moved_jobs(old, new, ratio, reference_ns) if old and new else []
        changes = list(_changes(before, now))
        if not (clauses or changes) and _may_be_no_fault(reference, now, min(levels), lasts):
            continue
        remedies = ["compare traces from before and after with `otel-infer diff`"]
        if clauses:
            remedies = ["find what changed in the weights, the inputs or the code of what moved"]
        elif old and new:
            clauses = ["no job stands out, as all slowed about alike"]
            remedies = ["look for other work on the machine, or a lower clock"]
        undo = [remedy or _set_threads(traffic, before.threads or 1) for _, remedy in changes]
        is_sized = step or runs[-1].sample.shapes
        sizes = "at the same input sizes" if is_sized else "for inputs of unknown size"
        explanation = (
            f"{f'{step.capitalize()} steps' if step else 'Runs'} take {ratio:.2f} times as long as"
            f" they did {sizes}, {duration(ratio * reference_ns)} against {duration(reference_ns)}"
        )
        clauses += [change for change, _ in changes]
        explanation += f": {'; '.join(clauses)}." if clauses else "."
        return Advice(explanation, _sentence(", or ".join(undo or remedies)))
    return None


def _share_without_core(run: Observed, traffic: Traffic) -> float:
    """Return for how much of a run its thread had no core, or its threads had to share theirs."""
    share = (run.vitals.queue_wait or 0) / run.duration_ns
    if run.vitals.overlap and fills_cores(run.vitals, run.duration_ns, traffic.cores):
        runs = 1 + run.vitals.overlap / run.duration_ns
        wanted = runs * min(traffic.deployment.threads or 1, traffic.cores)
        # The others may only be waiting, as for a device, so this one must have lost its core too.
        off_core = 1 - (run.vitals.cpu or 0) / run.duration_ns
        share = max(share, min(1 - traffic.cores / wanted, 2 * off_core))
    return share


def _may_lack_cores(traffic: Traffic) -> bool:
    """Make the quick check, which spares a healthy model the rest of the rule."""
    has_pool = (traffic.deployment.threads or 1) > 1

    def may_lack_one(run: Observed) -> object:
        waited = 4 * (run.vitals.queue_wait or 0) > run.sample.duration_ns
        return waited or run.vitals.overlap or (has_pool and run.vitals.process_involuntary)

    return traffic.share(may_lack_one) >= 0.25


def short_of_cores(traffic: Traffic, holds: bool) -> Advice | None:
    runs, process = traffic.runs, traffic.process
    if len(runs) < _MIN_LONG_WINDOW or not (holds or _may_lack_cores(traffic)):
        return None
    if fmean(run.concurrency == 1 for run in runs) < MIN_BEGUN_ALONE:  # as is known only by now
        runs = [run._replace(met_by_chance=False) if run.met_by_chance else run for run in runs]
    shares = (None if run.met_by_chance else _share_without_core(run, traffic) for run in runs)
    levels, counted_runs = medians_by_part(shares), [run for run in runs if not run.met_by_chance]
    last = counted_runs[-len(runs) // 3 :] or runs
    others = median((run.vitals.overlap or 0) / run.duration_ns for run in last)
    threads = traffic.deployment.threads or 1
    if threads > 1 and others < 0.1 and len(counted_runs) > 0.9 * len(runs):
        # The calling thread spins while it waits for a helper, and so shows no wait of its own.
        pool_share = process.pool_wait_ns / (process.pool_wait_ns + process.pool_cpu_ns or 1)
        preempted = medians_by_part(bool(run.vitals.process_involuntary) for run in runs)
        levels = [
            max(own, pool_share * is_so) for own, is_so in zip(levels, preempted, strict=True)
        ]
    share = max(levels[1:])
    lasts = holds and traffic.still_costs("short_of_cores", None, share / (1.001 - share), 0.25)
    if not lasts and (min(levels) < 0.25 or levels[-1] * traffic.typical_ns < _MIN_COST_NS):
        return None
    said = f"Runs spend {share:.0%} of their {duration(traffic.typical_ns)} without a core"
    used = sum(run.vitals.process_cpu or 0 for run in last) / sum(run.duration_ns for run in last)
    return _who_has_the_cores(traffic, said, others, used)


def _who_has_the_cores(traffic: Traffic, said: str, others: float, used: float) -> Advice:
    """Finish what is `said`, given how many other runs there are and how many cores are used."""
    process, cores, threads = traffic.process, traffic.cores, traffic.deployment.threads or 1
    if process.throttled_ns > 0.1 * process.at_ns > 0:
        is_known = traffic.quota < math.inf
        quota = f"quota of {counted(round(traffic.quota, 2), 'core')}" if is_known else "CPU quota"
        setting = _set_threads(traffic, (traffic.quota if is_known else used) / (1 + others))
        least = int(traffic.quota) + 1 if is_known else 1  # Other processes may share it.
        remedy = f"Raise the quota to {max(least, math.ceil(threads * (1 + others)))}"
        return Advice(
            f"{said}, because the container's {quota} keeps running out.",
            f"{remedy}, or {setting}." if threads > 1 else f"{remedy}.",
        )
    if used < 0.65 * cores:
        remedy = "Give this process cores of its own, or move the other work"
        return Advice(
            f"{said}: other processes have the cores, and this one gets {used:.1f} of {cores:g}.",
            f"{remedy}. Failing that, {_set_threads(traffic, used)}."
            if threads > 1
            else f"{remedy}.",
        )
    if others >= 0.1:
        fitting = max(1, int(cores / (1 + others)))
        limit = f"allow only {counted(max(1, cores // fitting))} at a time, as with a semaphore"
        return Advice(
            f"{said}: this process's other runs have the cores. It makes {1 + others:.1f} at a"
            f" time, with {counted(threads, 'thread')} each, on {counted(cores, 'core')}.",
            _sentence(
                f"{_set_threads(traffic, fitting)}, and {limit}" if threads > fitting else limit
            ),
        )
    if process.pool_cpu_ns + process.pool_wait_ns > (threads - 0.5) * process.at_ns:
        explanation = f"{said}: another pool of threads in this process spins, and has the cores."
        if threads > cores:
            explanation = f"{said}: its own {threads} threads share {counted(cores, 'core')}."
            return Advice(explanation, _sentence(_set_threads(traffic, cores)))
        return Advice(explanation, f"Stop idle threads from spinning. {_NO_SPINNING}")
    fewer = f", or {_set_threads(traffic, threads - 1)}" if threads > 1 else ""
    return Advice(
        f"{said}: other threads of this process have the cores.",
        f"Move their work to another process{fewer}.",
    )


def blocks_event_loop(traffic: Traffic, holds: bool) -> Advice | None:
    blocking = [run.duration_ns for run in traffic.latest if run.vitals.blocks_loop]
    if len(blocking) < len(traffic.latest) * (0.1 if holds else 0.4):
        return None
    blocked_ns = median(traffic.symptoms.get(symptoms.BLOCKS_EVENT_LOOP) or blocking)
    if blocked_ns < _MIN_BLOCKING_NS / (2 if holds else 1):
        return None
    return Advice(
        f"{len(blocking)} of the last {counted(len(traffic.latest))} were made on the thread of an"
        f" asyncio loop, and each call stopped all its other tasks for {duration(blocked_ns)}.",
        "Call it with `await asyncio.to_thread(...)`, or from a handler that is a plain `def`.",
    )


def training_mode(traffic: Traffic, holds: bool) -> Advice | None:
    if traffic.symptom_share(symptoms.TRAINING_MODE) < (0.1 if holds else 0.5):
        return None
    if not holds and traffic.typical_ns < 2 * _MIN_COST_NS:
        return None
    is_training, keeps_graph = traffic.symptoms[symptoms.TRAINING_MODE][-1]
    faults = {
        "in training mode, with dropout or batch statistics on": is_training,
        "with gradients on, so that each builds an autograd graph": keeps_graph,
    }
    remedies = {"call model.eval() once": is_training}
    remedies["make each call within `torch.inference_mode()`"] = keeps_graph
    said = ", and ".join(filter(faults.get, faults))
    return Advice(
        f"Its runs of {duration(traffic.typical_ns)} are made {said}.",
        _sentence(", and ".join(filter(remedies.get, remedies))),
    )


def _slow_beside_peers(sample: JobSample) -> dict[str, tuple[int, float]]:
    """Return the jobs that take far longer than others of their type, with both times."""
    by_type: dict[str, list[tuple[Job, int]]] = {}
    for job, took_ns in sample.leaves():
        by_type.setdefault(job.operation_type, []).append((job, took_ns))
    duration_ns = sample.counters.end_ns - sample.counters.start_ns
    lost_ns, found = most_time_without_core(Vitals(*sample.counters.counts())), {}
    for peers in by_type.values():
        for job, took_ns in peers:
            if took_ns < 0.1 * duration_ns or not job.size:
                continue
            others = [(one, ns) for one, ns in peers if one is not job and one.size]
            if alike := [ns for one, ns in others if one.size == job.size]:
                usual_ns, limit = median(alike), 3
            else:  # The time for each byte varies far more, so it must exceed that of them all.
                scaled = [ns * job.size / one.size for one, ns in others]
                usual_ns, limit = max(scaled) if scaled[2:] else took_ns, 8
            if took_ns - lost_ns > limit * usual_ns and took_ns - usual_ns > _MIN_COST_NS:
                found[job.name] = took_ns, usual_ns
    return found


def denormals(traffic: Traffic, holds: bool) -> Advice | None:
    if traffic.share(lambda run: run.vitals.denormals) < (0.5 if holds else 0.9):
        return None
    # The flag is also set in healthy runs, so a job must be slow as well, and not by chance.
    found = list(map(_slow_beside_peers, traffic.job_samples))
    names = [name for name in found[-1] if all(name in one for one in found)] if found[1:] else []
    if not names and holds:
        found, names = ([one for one in found if one] or [{}])[-1:], []
        names = list(found[-1])
    if not names:
        return None
    clauses = [
        f"the job {_quoted(name)} takes {duration(found[-1][name][0])} where its like take"
        f" {duration(found[-1][name][1])}"
        for name in names[:_MAX_JOBS_NAMED]
    ]
    remedy = "set the subnormal weights to zero in the model's file"
    if setting := _DENORMAL_SETTINGS.get(traffic.deployment.runtime):
        remedy = f"{setting}, or {remedy}"
    return Advice(
        f"Its runs compute with subnormal numbers, and {'; '.join(clauses)}.", _sentence(remedy)
    )


def _how_to_pad(runs: list[Observed]) -> str:
    lengths: dict[tuple[int, str, int], set[int]] = {}
    for shapes in filter(None, (run.sample.shapes for run in runs)):
        for key, length in shapes.lengths().items():
            lengths.setdefault(key, set()).add(length)
    (_, name, axis), seen = max(lengths.items(), key=lambda item: len(item[1]))
    multiple = 2 ** max(3, round(math.log2((max(seen) - min(seen)) / 8 + 1)))
    return (
        f"Pad axis {axis} of {_quoted(name) if name else 'the input'}, which is from {min(seen)} to"
        f" {max(seen)} long, to a multiple of {multiple}, so that shapes repeat."
    )


def _new_within_horizon(traffic: Traffic, repeats: Repeats, holds: bool) -> Advice | None:
    # A generation's decodes are three quarters of its runs here.
    candidates = traffic.runs if holds or traffic.share(repeats.is_new) >= 0.1 else ()
    runs = [run for run in candidates if run.sample.shapes and not run.sample.is_decode]
    # Every shape is new while a process warms up, so it must still be so in the latest runs.
    if not runs or (share := fmean(map(repeats.is_new, runs[-len(runs) // 3 :]))) < 0.3:
        repeats.forget()
        return None
    repeats.compare(runs)
    if not (speedup := repeats.speedup()):
        return None
    if not holds and (share < 0.5 or len(traffic.runs) < _MIN_LONG_WINDOW):
        return None
    new = list(filter(repeats.is_new, runs))
    new_ns = median(run.unqueued_ns for run in new)
    if not holds and new_ns * (1 - 1 / speedup) < _MIN_COST_NS:
        return None
    return Advice(
        f"{share:.0%} of its runs have an input shape that is new to the last"
        f" {counted(repeats.horizon)}, and take {duration(new_ns)} against"
        f" {duration(new_ns / speedup)} when a shape comes again.",
        _how_to_pad(new),
    )


def new_shapes(traffic: Traffic, holds: bool) -> Advice | None:
    found = [_new_within_horizon(traffic, repeats, holds) for repeats in traffic.repeats]
    return next(filter(None, found), None)


def no_kv_cache(traffic: Traffic, holds: bool) -> Advice | None:
    contexts = traffic.symptoms.get(symptoms.NO_KV_CACHE, [])
    recomputed = list(filter(None, contexts))
    least, share = (1, 0.1) if holds else (2, 0.5)
    if len(contexts) < least or len(recomputed) < len(contexts) * share:
        return None
    if not holds and median(recomputed) < _MIN_CONTEXT:
        return None
    return Advice(
        f"Each step of its generations computes the whole context again, which is about"
        f" {median(recomputed):.0f} tokens and not 1, and takes {duration(traffic.typical_ns)}.",
        "Pass use_cache=True to generate, or set it in the model's generation_config.",
    )


def padding(traffic: Traffic, holds: bool) -> Advice | None:
    masks = traffic.symptoms.get(symptoms.PADDING, [])
    # A generation reads one mask for many steps.
    batches = sum(not run.sample.is_decode for run in traffic.latest)
    if not masks or len(masks) < max(1 if holds else 4, batches / (8 if holds else 3)):
        return None
    real, tokens = (fmean(column) for column in zip(*masks, strict=True))
    if 1 - real / tokens < (0.4 if holds else 0.5):
        return None
    if not holds and traffic.typical_ns < 2 * _MIN_COST_NS:
        return None
    return Advice(
        f"{1 - real / tokens:.0%} of the tokens in its batches are padding: {real:.0f} of"
        f" {tokens:.0f} are real, in a run of {duration(traffic.typical_ns)}.",
        'Batch texts of like length together, and tokenise with padding="longest" and not'
        ' "max_length". Give a few long texts a call of their own.',
    )


def input_copies(traffic: Traffic, holds: bool) -> Advice | None:
    if traffic.symptom_share(symptoms.INPUT_COPIES) < (0.1 if holds else 0.5):
        return None
    share = traffic.lead_share or 0
    if share < (0.15 if holds else 0.25) or share * traffic.typical_ns < _MIN_COST_NS / (1 + holds):
        return None
    return Advice(
        f"{share:.0%} of each run of {duration(traffic.typical_ns)} goes by before its first job,"
        f" because {traffic.symptoms[symptoms.INPUT_COPIES][-1]}, and must be converted.",
        "Give the model C-contiguous NumPy arrays of its own types. Make them so where the data"
        " arrives, as with numpy.frombuffer on a binary body, since later it costs as much.",
    )


def reloading(traffic: Traffic, holds: bool) -> Advice | None:
    loads, latest = sum(traffic.symptoms.get(symptoms.RELOADING, ())), traffic.latest
    elapsed_ns = latest[-1].sample.counters.end_ns - latest[0].sample.counters.start_ns
    if loads < (1 if holds else 4) or elapsed_ns > loads * 600e9:
        return None
    return Advice(
        f"It was loaded {counted(loads, 'time')} during its last {counted(len(latest))}, which"
        f" spanned {duration(elapsed_ns)}. Each load and the first run after it are slow.",
        "Load the model once, as the process starts, and let every request share it.",
    )


def forked_session(traffic: Traffic, holds: bool) -> Advice | None:
    threads = traffic.deployment.threads or 1
    if not traffic.deployment.has_lost_pool or threads < 2:
        return None
    alone = [run for run in traffic.runs if run.vitals.overlap == 0 and run.vitals.cpu]
    if not holds and (len(alone) < 8 or traffic.typical_ns < 5 * _MIN_COST_NS):
        return None
    if alone and median(cpu_of_others(run.vitals) / run.duration_ns for run in alone) > 0.25:
        return None
    return Advice(
        f"It was loaded with {threads} threads before this process was forked, and a fork keeps"
        f" none of them, so its runs of {duration(traffic.typical_ns)} use one core.",
        "Load the model in each worker after the fork, such as by leaving out Gunicorn's --preload."
        f" If one core for each worker is what you want, {_set_threads(traffic, 1)}.",
    )


def may_be_building(traffic: Traffic) -> bool:
    """Say whether the latest runs could lead to one of the findings that need a long window."""
    is_slower = any(reference.level() >= SLOWER for reference in traffic.references.values())
    has_new_shapes = traffic.share(traffic.repeats[0].is_new) >= 0.25
    return is_slower or has_new_shapes or _may_lack_cores(traffic)


RULES: Final[Mapping[str, Callable[[Traffic, bool], Advice | None]]] = {
    "slower": slower,
    "short_of_cores": short_of_cores,
    "blocks_event_loop": blocks_event_loop,
    "training_mode": training_mode,
    "denormals": denormals,
    "new_shapes": new_shapes,
    "no_kv_cache": no_kv_cache,
    "padding": padding,
    "input_copies": input_copies,
    "reloading": reloading,
    "forked_session": forked_session,
}
