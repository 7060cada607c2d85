"""Each way to run an ONNX Runtime session. Each takes inputs and perhaps RunOptions."""

import queue

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as bound


def feeds(n=4, shape=None):
    """For `reshape_model`."""
    return {"x": np.arange(n, dtype=np.float32) - 1, "shape": np.array([shape or n])}


def tokens(count):
    """For MiniLM."""
    ids = np.arange(100, 100 + count)[None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def open_session(path, threads=2, providers=None, **settings):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    for name, value in settings.items():
        setattr(options, name, value)
    return ort.InferenceSession(str(path), options, providers)


def with_binding(session, inputs, *options):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output(session.get_outputs()[0].name)
    session.run_with_iobinding(binding, *options)
    return binding.copy_outputs_to_cpu()[0]


def with_values(session, inputs, *options):
    values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in inputs.items()}
    return session.run_with_ort_values(None, values, *options)[0].numpy()


def with_vectors(session, inputs, options=None):
    given, fetched = bound.OrtValueVector(), bound.OrtValueVector()
    for value in inputs.values():
        given.push_back(ort.OrtValue.ortvalue_from_numpy(value)._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    wanted = [session.get_outputs()[0].name]
    session.run_with_ortvaluevector(
        options or ort.RunOptions(), list(inputs), given, wanted, fetched, [cpu]
    )
    return fetched[0].numpy().copy()


def with_callback(session, inputs, *options):
    answers = queue.Queue()
    session.run_async(None, inputs, lambda *answer: answers.put(answer), "mine", *options)
    outputs, user_data, error = answers.get(timeout=30)
    assert user_data == "mine"
    if error:
        raise RuntimeError(error)
    return outputs[0]


def plainly(session, inputs, *options):
    return session.run(None, inputs, **({"run_options": options[0]} if options else {}))[0]


each_way = pytest.mark.parametrize(
    "call", [plainly, with_binding, with_values, with_vectors, with_callback]
)
