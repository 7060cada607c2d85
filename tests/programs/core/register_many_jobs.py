"""Registers more jobs than fit, through the library that is its argument."""

import ctypes
import sys

from otel_infer import adapters

c = ctypes.CDLL(sys.argv[1])
c.connect_to(ctypes.c_uint64(adapters.c_table()))
ids = [c.job(b"%d" % n, None, None, 0) for n in range(70000)]
print(len(set(ids) - {0}), ids[-1], c.job(b"7", None, None, 0) == ids[7])
