"""Writes the spans of requests with known times, which are milliseconds, as OTLP JSON."""

import itertools
import json

_START_NS = 1_800_000_000 * 10**9
_FIELDS = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
MS = 10**6


class Spans:
    def __init__(self):
        self.all, self._ids = [], itertools.count(1)

    def add(self, parent, name, start, end, attributes=None, link=None):
        """Add a span. Without a parent it begins a trace, a minute after the one before."""
        number = next(self._ids)
        trace = int(parent["traceId"], 16) if parent else number
        origin = (link or parent or {}).get("origin", _START_NS + number * 60 * 10**9)
        span = {
            "origin": origin,
            "traceId": f"{trace:032x}",
            "spanId": f"{number:016x}",
            "parentSpanId": parent["spanId"] if parent else "",
            "name": name,
            "startTimeUnixNano": origin + start * MS,
            "endTimeUnixNano": origin + end * MS,
            "attributes": [
                {"key": key, "value": {_FIELDS[type(value)]: value}}
                for key, value in (attributes or {}).items()
            ],
        }
        self.all.append(span)
        return span

    def run(self, parent, start, end, attributes=None, job="dense", model="m"):
        own = {"infer.model.name": model}
        run = self.add(parent, f"infer {model}", start, end, own | (attributes or {}))
        if job:
            self.add(run, job, start, end, own | {"infer.operation.type": job.title()})
        return run

    def generation(self, prompt=8, prefill=100, tokens=4, step=20, attributes=None, kept=None):
        """Add a request that queries a database for 30 ms and generates. `kept` caps its steps."""
        end = 40 + prefill + (tokens - 1) * step
        request = self.add(None, "GET /chat", 0, end + 5)
        self.add(request, "SELECT", 5, 35)
        figures = {
            "gen_ai.usage.input_tokens": prompt,
            "gen_ai.usage.output_tokens": tokens,
            "infer.generation.steps": tokens,
            "infer.generation.first_token_ns": prefill * MS,
            "infer.children.dropped": tokens - (kept or tokens),
        }
        call = self.add(request, "generate m", 40, end, figures | (attributes or {}))
        self.run(call, 40, 40 + prefill, _step("prefill", 0, prompt), "attention")
        for index in range(1, kept or tokens):
            start = 40 + prefill + (index - 1) * step
            self.run(call, start, start + step, _step("decode", index, 1), "head")
        return request

    def write(self, path, without=()):
        spans = [span for span in self.all if not any(span is other for other in without)]
        path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
        return path


def _step(kind, index, tokens):
    shapes = f"input_ids[1,{tokens}]"
    return {"infer.step.kind": kind, "infer.step.index": index, "infer.input.shapes": shapes}


def verdict(cause, excess=None):
    said = {"infer.slow.cause": cause, "infer.slow.explanation": f"It was {cause}."}
    return said | ({} if excess is None else {"infer.slow.excess_ns": excess * MS})


def parts(explanation):
    return [(part.name, part.duration_ns / MS) for part in explanation.request.parts]
