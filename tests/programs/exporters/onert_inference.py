"""Runs a model once in onert, which reads or writes `exec_time.json` in the current folder."""

import sys

import numpy as np
import onert

session = onert.infer.session(sys.argv[1], "cpu;ruy")
session.infer([np.ones(i.dims[: i.rank], i.dtype) for i in session.get_inputs_tensorinfo()])
