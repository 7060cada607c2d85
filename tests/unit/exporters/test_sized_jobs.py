"""A job that has been given a sizing is the same as one that was made whole, and far lighter."""

import gc
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import Span

import otel_infer as oi
from otel_infer._exporters.otlp.encoder import OtlpEncoder
from otel_infer._model import attributes as names
from otel_infer._model.jobs import SizedJob, Sizing, span_attributes
from otel_infer._model.limits import Limits
from otel_infer._runtimes.onnxruntime.jobs import StepJobs
from otel_infer._util.text import ATTRIBUTE_BYTES

LONG = "int64[2], " * 500
CUT = LONG[: ATTRIBUTE_BYTES - 3] + "..."
counts = st.none() | st.integers(0, 2**63 - 1)
shapes = st.sampled_from(["", "float[1,16]", "bool[]", LONG])
sizings = st.builds(Sizing, counts, counts, shapes, shapes, shapes)
limits = st.builds(
    Limits, st.none() | st.integers(0, 16), span_value_length=st.none() | st.integers(0, 20)
)


def sized_and_whole(sizing, quantized=False):
    own = {"mine": "x", names.TIME_KIND: names.LAUNCH_TIME}
    unsized = oi.Job(
        "a", "gpu", [oi.Operation("Conv", 0, quantized)], own | {names.SIZE_UNKNOWN: True}
    )
    described = {
        "infer.operation.size_unknown": sizing.size is None,
        "infer.input.shapes": sizing.inputs,
        "infer.output.shapes": sizing.outputs,
        "infer.input.packed_shapes": sizing.packed,
    }
    described = {key: CUT if one == LONG else one for key, one in described.items() if one}
    operation = oi.Operation("Conv", sizing.size or 0, quantized, sizing.flops)
    return SizedJob(unsized, sizing), oi.Job("a", "gpu", [operation], own | described)


def public_fields(job):
    fields = "name backend operations attributes operation_type size flops quantized"
    return {field: getattr(job, field) for field in fields.split()}


@given(sizings, st.booleans())
def test_an_observer_sees_no_difference(sizing, quantized):
    sized, whole = sized_and_whole(sizing, quantized)
    assert public_fields(sized) == public_fields(whole)
    assert public_fields(pickle.loads(pickle.dumps(sized))) == public_fields(whole)
    assert span_attributes(sized) == span_attributes(whole)
    assert (names.SIZE_UNKNOWN in sized.attributes) == (sizing.size is None)


@given(sizings, st.booleans(), limits)
def test_nor_does_a_collector_under_any_limits(sizing, quantized, limits):
    spans = []
    for job in sized_and_whole(sizing, quantized):
        spans.append(span := Span.FromString(OtlpEncoder(limits=limits)._plain_job_fields(job)))
        span.attributes.sort(key=lambda pair: pair.key)
    assert spans[0] == spans[1]


def test_it_cannot_be_changed():
    with pytest.raises(AttributeError):
        sized_and_whole(Sizing(1, 1))[0].sizing = Sizing(2, 2)


def test_a_new_shape_leaves_the_garbage_collector_about_one_object_for_each_node():
    class Hook:
        def new_session(self, discard):
            return None

        def node(self, session, id):
            return b"node %d" % id, b"Add", b"CPUExecutionProvider", id, ""

        def read_note(self, note):
            return note[0], note[1], f"float[{note[1]}]", f"float[{note[1]}]"

    source, nodes, lengths = StepJobs(Hook()), range(200), range(1, 21)
    source.jobs(nodes, [None] * len(nodes))
    gc.collect()
    before = len(gc.get_objects())
    for length in lengths:
        jobs = source.jobs(nodes, [bytes([id, length]) for id in nodes])
    gc.collect()
    assert jobs[-1].attributes[names.INPUT_SHAPES] == "float[20]"
    assert len(gc.get_objects()) - before < 1.5 * len(nodes) * len(lengths)
