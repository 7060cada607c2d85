"""Requests on OpenVINO's own threads. A loop's count of turns shows whose nodes are whose."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import pytest

from support import openvino_models as models
from support.openvino_models import STREAMS, compiled, jobs_of, looping, ones, runs_of, turns

pytestmark = pytest.mark.usefixtures("ov")

MISSING = "infer.jobs.missing"
ONE_TURN = "infer m\n  loop\n    turn\n  sum"


@pytest.fixture
def held(ov, captured):
    """A request, and the event without which its inference cannot end."""
    opened = threading.Event()
    request = captured.telemetry.instrument(compiled(models.gated(opened))).create_infer_request()
    yield request, opened
    opened.set()
    ov.InferRequest.wait(request)  # Its destructor would wait with the GIL, which the gate needs.


def request_span(captured, count):
    return captured.tracer.start_as_current_span("request", attributes={"turns": count})


def wanted_and_found(captured):
    """Return how many turns each request asked for, and how many it has, if its run has jobs."""
    spans = captured.spans
    turns_by_trace = Counter(span.context.trace_id for span in spans if span.name == "turn")
    traces = {run.context.trace_id for run in runs_of(spans) if MISSING not in run.attributes}
    traces &= {job.context.trace_id for job in jobs_of(spans)}
    requests = [
        span for span in spans if span.name == "request" and span.context.trace_id in traces
    ]
    wanted = [request.attributes["turns"] for request in requests]
    return wanted, [turns_by_trace[request.context.trace_id] for request in requests]


def by_infer(ov, model):
    return model.create_infer_request().infer, lambda: None


def by_wait(ov, model):
    request = model.create_infer_request()
    return lambda inputs: (request.start_async(inputs), request.wait()), lambda: None


def by_callback(ov, model):
    request, done = model.create_infer_request(), threading.Semaphore(0)
    request.set_callback(lambda userdata: done.release(), None)

    def run(inputs):
        request.start_async(inputs)
        done.acquire(timeout=60)
        ov.InferRequest.wait(request)  # OpenVINO loses its callback if it is started from within.

    return run, lambda: None


def by_queue(ov, model):
    queue = ov.AsyncInferQueue(model, 3)
    return queue.start_async, queue.wait_all


def by_queue_with_callback(ov, model):
    queue = ov.AsyncInferQueue(model, 3)
    queue.set_callback(lambda request, userdata: None)
    return queue.start_async, lambda: ov.AsyncInferQueue.wait_all(queue)


WAYS = (by_infer, by_wait, by_callback, by_queue, by_queue_with_callback)


@pytest.mark.parametrize(
    ("device", "settings"),
    [("CPU", models.ONE_THREAD), ("CPU", STREAMS), ("AUTO", {"PERFORMANCE_HINT": "THROUGHPUT"})],
    ids=["one stream", "two streams", "AUTO"],
)
def test_under_load_each_request_gets_its_own_nodes(ov, captured, device, settings):
    model = captured.telemetry.instrument(compiled(looping(), device, settings))
    untraced, counts = compiled(looping(), device, settings), itertools.count()

    def serve(way, model):
        run, finish = way(ov, model)
        for _ in range(30):
            with request_span(captured, count := 1 + next(counts) % 11):
                run(turns(count))
        finish()

    with ThreadPoolExecutor(2 * len(WAYS)) as pool:
        list(pool.map(serve, WAYS * 2, [model, untraced] * len(WAYS)))
    wanted, found = wanted_and_found(captured)
    assert len(wanted) == len(runs_of(captured.spans)) == 30 * len(WAYS)
    assert found == wanted


@pytest.mark.parametrize("device", ["BATCH:CPU(2)", "MULTI:CPU", "HETERO:CPU"])
def test_a_device_that_shares_requests_out_gives_the_right_nodes_or_says_why_not(
    ov, captured, device
):
    model = captured.telemetry.instrument(compiled(models.dense((1, 8)), device, {}))
    requests = [model.create_infer_request() for _ in range(2)]
    for request in requests:
        request.start_async(ones(1, 8))
    for request in requests:
        request.wait()
    runs, jobs = runs_of(captured.spans), jobs_of(captured.spans)
    assert len(runs) == 2
    for run in runs:
        names = [job.name for job in jobs if job.parent.span_id == run.context.span_id]
        assert names == ([] if MISSING in run.attributes else ["dense", "softmax"])
    assert not device.startswith("BATCH") or "tied" in runs[0].attributes[MISSING]


def test_threads_that_fight_over_one_request_get_no_nodes_of_another(captured):
    request = captured.telemetry.instrument(
        compiled(looping(), "CPU", STREAMS)
    ).create_infer_request()
    request.infer(turns(3))
    captured.clear()

    def serve(_):
        successes = 0
        for _ in range(100):
            with request_span(captured, 3):
                try:
                    request.start_async()
                    request.wait()
                    successes += 1
                except RuntimeError as error:
                    assert "busy" in str(error)  # noqa: PT017
        return successes

    with ThreadPoolExecutor(4) as pool:
        successes = sum(pool.map(serve, range(4)))
    request.wait()
    spans = captured.spans
    failed = {run.context.trace_id for run in runs_of(spans) if not run.status.is_ok}
    assert successes
    assert not failed & {job.context.trace_id for job in jobs_of(spans)}
    assert len(runs_of(spans)) == 400
    wanted, found = wanted_and_found(captured)
    assert found == wanted


class Meanwhile:
    """An input that acts as another thread would: after a call's claim, and before its start."""

    def __init__(self, act):
        self.acts = [act]

    def __array__(self, *args, **kwargs):
        while self.acts:
            self.acts.pop()()
        return ones()


def test_an_input_is_converted_no_more_often_than_without_us(captured):
    model, conversions = compiled(looping()), []

    class Lazy:
        def __array__(self, *args, **kwargs):
            conversions.append(1)
            return ones()

    model({**turns(1), "x": Lazy()})
    untraced = len(conversions)
    captured.telemetry.instrument(model)({**turns(1), "x": Lazy()})
    assert len(conversions) == 2 * untraced


@pytest.mark.parametrize("wait", [methodcaller("wait"), methodcaller("wait_for", 0)])
def test_a_wait_ends_no_call_that_has_yet_to_start(captured, wait):
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    request.infer(turns(1))
    request.start_async()
    request.wait()
    captured.clear()
    request.start_async({**turns(1), "x": Meanwhile(lambda: wait(request))})
    request.wait()
    assert captured.tree(MISSING) == ONE_TURN


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_call_that_is_overtaken_stays_open_and_neither_gets_nodes(captured, has_callback):
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    if has_callback:
        request.set_callback(lambda userdata: None, None)
    request.start_async(turns(1))
    request.wait()
    captured.clear()
    ended = []

    def overtake():
        request.start_async(turns(2))
        request.wait()
        ended.extend(runs_of(captured.spans))

    request.start_async({**turns(1), "x": Meanwhile(overtake)})
    request.wait()
    assert len(ended) == 1
    assert jobs_of(captured.spans) == []
    reasons = [run.attributes[MISSING] for run in runs_of(captured.spans)]
    assert reasons == ["its request was used by two calls at once"] * 2


def test_a_late_callback_does_not_end_the_next_call(ov, captured, monkeypatch):
    from otel_infer._runtimes.openvino import requests

    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    arrived, may_go = threading.Event(), threading.Event()
    end_at_callback = requests._end_at_callback

    def late(slot):
        arrived.set()
        may_go.wait(60)
        end_at_callback(slot)

    monkeypatch.setattr(requests, "_end_at_callback", late)
    request.set_callback(lambda userdata: None, None)
    request.start_async(turns(1))
    arrived.wait(60)
    let_go = Meanwhile(lambda: (may_go.set(), ov.InferRequest.wait(request)))
    request.start_async({**turns(1), "x": let_go})
    request.wait()
    assert captured.tree(MISSING) == "\n".join([ONE_TURN] * 2)


@pytest.mark.parametrize("method", ["infer", "start_async"])
def test_a_refused_call_gets_no_nodes_of_the_inference_that_was_in_its_way(
    ov, captured, held, method
):
    request, opened = held

    def be_in_the_way():
        ov.InferRequest.start_async(request, turns(1))
        try:
            ov.InferRequest.start_async(request)
        finally:
            opened.set()
            ov.InferRequest.wait(request)

    with pytest.raises(RuntimeError, match="busy"):
        getattr(request, method)({**turns(1), "x": Meanwhile(be_in_the_way)})
    assert jobs_of(captured.spans) == []
    assert "two calls at once" in captured.span("infer m").attributes[MISSING]


def test_a_start_that_is_refused_as_busy_takes_nothing_from_the_run_under_way(captured, held):
    request, opened = held
    request.start_async(turns(1))
    with pytest.raises(RuntimeError, match="busy"):
        request.start_async()
    opened.set()
    request.wait()
    first, refused = runs_of(captured.spans)
    assert first.status.is_ok
    assert not refused.status.is_ok
    assert jobs_of(captured.spans) == []
    assert "two calls at once" in first.attributes[MISSING]


def test_an_inference_behind_our_back_is_not_taken_for_ours(ov, captured, monkeypatch):
    # Or the worker could rightly end the run before the second inference.
    monkeypatch.setattr("otel_infer._runtimes.openvino.requests._poll", lambda *_: None)
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    request.start_async(turns(1))
    ov.InferRequest.wait(request)
    ov.InferRequest.infer(request, turns(2))
    request.wait()
    assert "two calls at once" in captured.span("infer m").attributes[MISSING]


def test_threads_that_start_a_queue_at_once_get_no_nodes(ov, captured):
    queue = ov.AsyncInferQueue(captured.telemetry.instrument(compiled(looping())), 2)

    def interrupt():
        thread = threading.Thread(target=queue.start_async)
        thread.start()
        thread.join()
        ov.AsyncInferQueue.wait_all(queue)  # or OpenVINO may refuse the first as busy

    for index in range(2):
        queue[index].infer(turns(1))
    captured.clear()
    queue.start_async({**turns(1), "x": Meanwhile(interrupt)})
    queue.wait_all()
    assert [MISSING in run.attributes for run in runs_of(captured.spans)] == [True, True]


def test_a_run_ends_with_its_inference_however_late_it_is_waited_for(ov, captured):
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    request.start_async(turns(1))
    ov.InferRequest.wait(request)
    time.sleep(0.05)
    with captured.tracer.start_as_current_span("later"):
        assert request.wait_for(1000)
    run = captured.span("infer m")
    assert captured.span("sum").end_time <= run.end_time < captured.span("later").start_time
    assert "infer.run.cpu_ns" not in run.attributes


def test_a_wait_that_times_out_ends_nothing(captured, held):
    request, opened = held
    request.start_async(turns(1))
    assert request.wait_for(0) is False
    assert captured.spans == []
    opened.set()
    request.wait()
    assert captured.span("sum").status.is_ok


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_failure_on_a_worker_marks_the_run_and_its_node(captured, has_callback):
    request = captured.telemetry.instrument(compiled(models.scattering())).create_infer_request()
    if has_callback:
        request.set_callback(lambda userdata: None, None)
    request.start_async(turns(5))
    with pytest.raises(RuntimeError, match="scatter"):
        request.wait()
    assert captured.tree() == "infer m !RuntimeError\n  softmax\n  scatter !RuntimeError"


def test_a_poll_that_comes_before_a_failures_exception_leaves_its_run_open(ov, captured):
    request = captured.telemetry.instrument(compiled(models.scattering())).create_infer_request()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ov.InferRequest, "wait_for", lambda *_: False)
        request.start_async(turns(5))
        with pytest.raises(RuntimeError, match="scatter"):
            ov.InferRequest.wait(request)
        assert captured.spans == []
    assert captured.tree() == "infer m !RuntimeError\n  softmax\n  scatter !RuntimeError"


@pytest.mark.parametrize("then", ["wait_all", "start_async"])
def test_a_failure_in_a_queue_marks_its_run(ov, captured, then):
    queue = ov.AsyncInferQueue(captured.telemetry.instrument(compiled(models.scattering())), 1)
    queue.start_async(turns(5))
    with pytest.raises(RuntimeError, match="scatter"):
        getattr(queue, then)()
    assert captured.tree() == "infer m !RuntimeError\n  softmax\n  scatter !RuntimeError"


def test_a_callback_gets_its_userdata_and_may_start_its_request_again(ov, captured):
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    heard, restarted = [], threading.Event()

    def again(userdata):
        heard.append(userdata)
        if len(heard) == 1:
            request.start_async(turns(2), "second")
            restarted.set()

    request.set_callback(again, None)
    request.start_async(turns(1), "first")
    assert restarted.wait(60)
    request.wait()
    request.wait()
    assert heard[0] == "first"
    assert [job.name for job in jobs_of(captured.spans)].count("turn") == 3
    assert len(runs_of(captured.spans)) == 2


def test_a_queues_userdata_stays_the_programs_own_even_once_uninstrumented(ov, captured):
    model, heard = captured.telemetry.instrument(compiled(looping())), []
    queue = ov.AsyncInferQueue(model, 2)
    queue.set_callback(lambda request, userdata: heard.append(userdata))
    queue.start_async(turns(1), "traced")
    queue.wait_all()
    captured.telemetry.uninstrument(model)
    queue.start_async(inputs=turns(1), userdata="untraced")
    queue.wait_all()
    assert heard == queue.userdata == ["traced", "untraced"]
    assert len(runs_of(captured.spans)) == 1


def test_a_queue_can_be_instrumented_after_its_callback_is_set(ov, captured):
    queue, heard = ov.AsyncInferQueue(compiled(looping()), 2), []
    queue.set_callback(lambda request, userdata: heard.append(userdata))
    captured.telemetry.instrument(queue).start_async(turns(1), "given")
    queue.wait_all()
    assert heard == ["given"]
    assert captured.tree() == ONE_TURN


@pytest.mark.parametrize("instrumented", ["model", "queue"])
def test_a_queues_subclass_keeps_its_own_arguments(ov, captured, instrumented):
    class Tagging(ov.AsyncInferQueue):
        def start_async(self, count, *, tag):
            super().start_async(turns(count), {"id": tag + 1})

        def set_callback(self, heard):
            super().set_callback(lambda request, userdata: heard.append(userdata))

    model, heard = compiled(looping()), []
    queue = Tagging(captured.telemetry.instrument(model) if instrumented == "model" else model, 1)
    if instrumented == "queue":
        captured.telemetry.instrument(queue)
    queue.set_callback(heard)
    queue.start_async(1, tag=1)
    queue.wait_all()
    assert heard == queue.userdata == [{"id": 2}]
    assert captured.tree() == ONE_TURN


@pytest.mark.parametrize("is_first", [True, False])
def test_subclasses_of_a_model_and_a_request_are_traced_beneath_their_methods(
    ov, captured, is_first
):
    class Request(ov.InferRequest):
        def infer(self, rows, *, times=1):
            return list(map(super().infer, [ones(rows, 8)] * times))

    class Model(ov.CompiledModel):
        def __call__(self, rows):
            return Request(self.create_infer_request()).infer(rows, times=2)

    plain = compiled(models.dense((-1, 8)))
    instrument = captured.telemetry.instrument
    model = Model(instrument(plain)) if is_first else instrument(Model(plain))
    assert len(model(3)) == 2
    run = ["infer m infer.input.shapes=x[3,8]", "  dense", "  softmax"]
    assert captured.tree("infer.input.shapes").splitlines() == run * 2
    captured.telemetry.uninstrument(model)
    captured.clear()
    model(3)
    assert captured.spans == []


def test_a_later_patch_of_the_class_is_called(ov, captured, monkeypatch):
    request = captured.telemetry.instrument(compiled(looping())).create_infer_request()
    request.infer(turns(1))
    if MISSING in captured.span("infer m").attributes:
        pytest.skip("only a request with jobs looks the method up at each call")
    monkeypatch.setattr(ov.InferRequest, "infer", lambda self, inputs: "patched")
    assert request.infer(turns(1)) == "patched"


def test_an_override_that_goes_round_super_is_warned_of(ov, captured, caplog):
    class Direct(ov.InferRequest):
        def infer(self, inputs):
            return ov.InferRequest.infer(self, inputs)

    request = captured.telemetry.instrument(Direct(compiled(looping()).create_infer_request()))
    assert request.infer(turns(1))[0].shape == (2, 8)
    assert "Direct.infer is not traced" in caplog.text


@pytest.mark.parametrize("take", [lambda queue: queue[0], lambda queue: next(iter(queue))])
def test_a_request_that_is_taken_from_a_queue_ends_and_makes_runs(ov, captured, take):
    model = captured.telemetry.instrument(compiled(looping()))
    queue = ov.AsyncInferQueue(model, 1)
    queue.start_async(turns(1))
    (request := take(queue)).wait()
    assert captured.tree(MISSING) == ONE_TURN
    queue.start_async(turns(1))
    ov.AsyncInferQueue.wait_all(queue)
    take(queue).infer(turns(1))
    queue.wait_all()
    assert captured.tree(MISSING) == "\n".join([ONE_TURN] * 3)
    captured.telemetry.uninstrument(model)
    captured.clear()
    request.infer(turns(1))
    assert captured.spans == []


def test_the_model_that_a_request_gives_is_traced_as_its_own(ov, captured):
    model = captured.telemetry.instrument(compiled(looping()))
    for request in (model.create_infer_request(), ov.AsyncInferQueue(model, 1)[0]):
        captured.clear()
        (again := request.get_compiled_model())(turns(1))
        assert captured.tree(MISSING) == ONE_TURN
    captured.telemetry.uninstrument(model)
    captured.clear()
    again(turns(1))
    assert captured.spans == []


@pytest.mark.parametrize("change", ["instrument", "uninstrument"])
def test_a_run_outlasts_a_change_of_instrumenting(ov, captured, change):
    model = captured.telemetry.instrument(compiled(looping()))
    request, queue = model.create_infer_request(), ov.AsyncInferQueue(model, 1)
    request.start_async(turns(1))
    queue.start_async(turns(1))
    getattr(captured.telemetry, change)(model)
    request.wait()
    queue[0].wait()
    assert len(runs_of(captured.spans)) == 2


@pytest.mark.parametrize("is_queue", [False, True])
def test_a_callback_that_was_set_before_instrument_loses_no_run(ov, captured, is_queue):
    model, done = compiled(looping()), threading.Semaphore(0)
    target = ov.AsyncInferQueue(model, 2) if is_queue else model.create_infer_request()
    target.set_callback(lambda *_: done.release(), *([] if is_queue else [None]))
    captured.telemetry.instrument(model)
    with request_span(captured, 3):
        target.start_async(turns(3))
    assert done.acquire(timeout=60)
    assert wanted_and_found(captured) == ([3], [3])


@pytest.mark.parametrize("is_freed", [False, True])
def test_a_run_that_nobody_waits_for_arrives_without_a_flush(configure, app, is_freed):
    model = configure(tracer_provider=app.provider).instrument(compiled(looping()))
    requests = [model.create_infer_request()]
    requests[0].start_async(turns(1))
    if is_freed:
        requests.clear()
    deadline = time.monotonic() + 60
    while not app.spans and time.monotonic() < deadline:
        time.sleep(0.01)
    assert app.spans[0].name == "infer m"
