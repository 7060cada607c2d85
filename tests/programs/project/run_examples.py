"""Runs a page's examples: run_examples.py FILE [ASSUMPTION], in the folder that holds the file."""

import runpy
import sys

file, *assumptions = sys.argv[1:]
sys.argv[1:], sys.path[0] = [], ""
variables = {}
if "session" in assumptions:
    import onnxruntime

    variables.update(onnxruntime=onnxruntime, session=onnxruntime.InferenceSession("model.onnx"))
if "quiet transformers" in assumptions:
    from transformers import logging

    # Its progress bars and its advice on generating are no warnings of ours.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
runpy.run_path(file, variables, "__main__")
