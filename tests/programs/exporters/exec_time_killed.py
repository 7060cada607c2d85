"""Flushes a table, and is killed as that calls the function of `os` that is named."""

import os
import signal
import sys

import otel_infer as oi

path, function = sys.argv[1:]
table = oi.ExecTimeTable(path)
table.update("cpu", "op", False, 1, 1)
setattr(os, function, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
table.flush()
