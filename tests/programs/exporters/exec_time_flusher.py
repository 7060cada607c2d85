"""Prints a line and waits for one, and then updates and flushes a table eight times."""

import sys

import otel_infer as oi

table, number = oi.ExecTimeTable(sys.argv[1]), int(sys.argv[2])
print(flush=True)
input()
for step in range(8):
    table.update("cpu", "shared", False, 8 * number + step, 1)
    table.update("cpu", f"own {number} {step}", False, 1, 1)
    table.flush(timeout=60)
