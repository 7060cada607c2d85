"""A serving engine with continuous batching, whose steps take the time of a clock that it moves."""

import random
from collections import deque
from dataclasses import dataclass, field

from opentelemetry import trace

from otel_infer.adapters import TracedEngine, TracedModel

MS = 1_000_000


@dataclass
class Request:
    id: int
    prompt: int
    output: int
    cached: int
    written: int = field(default=0, init=False)
    computed: int = field(default=0, init=False)


class Engine:
    """A step takes 10 ms, 0.2 more for each token, and a little for the context."""

    def __init__(self, captured, clock, slots=16, budget=512, noise=0.05, **options):
        self.captured, self.clock = captured, clock
        model = TracedModel(captured.telemetry._host, "m", "toy", version="1")
        self.traced = TracedEngine(model, "toy", **options)
        self.slots, self.budget, self.noise = slots, budget, noise
        self.waiting, self.running, self.preempted = deque(), [], []
        self.chance, self.requests, self.steps = random.Random(0), 0, 0
        self.slowdown = 1

    def add(self, prompt=64, output=16, cached=0, arrived_ns=0):
        """Return the id of the request, which is also that of its trace."""
        self.requests += 1
        parent = trace.SpanContext(self.requests, 1, True, trace.TraceFlags(1))
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        self.traced.add_request(self.requests, prompt, context=context, arrived_ns=arrived_ns)
        self.waiting.append(Request(self.requests, prompt, output, cached))
        return self.requests

    def preempt(self, id):
        (request,) = [one for one in self.running if one.id == id]
        self.running.remove(request)
        self.preempted.append(id)
        request.cached = 0
        return request

    def schedule(self):
        """Return the next step, and how long it takes."""
        tokens, admitted, left = {}, {}, self.budget
        for request in self.running:
            tokens[request.id] = min(left, request.prompt + request.written - request.computed)
            left -= tokens[request.id]
        while self.waiting and left and len(self.running) < self.slots:
            self.running.append(request := self.waiting.popleft())
            request.computed, length = request.cached, request.prompt + request.written
            admitted[request.id] = request.cached, length
            tokens[request.id] = min(left, length - request.cached)
            left -= tokens[request.id]
        self.tokens = {id: count for id, count in tokens.items() if count}
        context = sum(one.computed for one in self.running if one.id in self.tokens)
        preempted, self.preempted = self.preempted, []
        step = self.traced.step(self.tokens, context, admitted=admitted, preempted=preempted)
        milliseconds = self.slowdown * (10 + 0.2 * (self.budget - left) + context / 2000)
        return step, round(MS * milliseconds * self.chance.lognormvariate(0, self.noise))

    def step(self, extra_ms=0, **counts):
        step, duration_ns = self.schedule()
        with step:
            self.clock.counts = counts
            self.clock.now += duration_ns + extra_ms * MS
        for request in self.running[:]:
            request.computed += self.tokens.get(request.id, 0)
            request.written += request.computed == request.prompt + request.written
            if request.written == request.output:
                self.running.remove(request)
                self.traced.end_request(request.id, request.output, "length")
        self.steps += 1
        if self.steps % 64 == 0:
            self.captured.telemetry.flush()

    def drain(self):
        while self.waiting or self.running:
            self.step()

    def serve(self, count, per_second=8, make=None):
        """Serve requests that arrive at random, with prompts and outputs of mixed lengths."""
        chance, due = self.chance, self.clock.now
        for _ in range(count):
            due += round(1e9 * chance.expovariate(per_second))
            while self.clock.now < due and (self.waiting or self.running):
                self.step()
            self.clock.now = max(self.clock.now, due)
            lengths = [1 + round(chance.lognormvariate(mean, 0.6)) for mean in (4.5, 3)]
            self.add(*(make() if make else lengths), arrived_ns=due)
        self.drain()

    def spans(self):
        """Return each request's span, by its id."""
        spans = self.captured.spans
        return {span.context.trace_id: span for span in spans if span.name == "generate m"}
