"""Runs dense models with no otel-infer. Its arguments are the backends, the width and the files."""

import sys

import numpy as np
import onert

backends, width, *files = sys.argv[1:]
for file in files:
    onert.infer.session(file, backends).infer([np.ones((1, int(width)))])
