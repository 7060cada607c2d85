"""Prints what becomes of the files that vitals are read from, in a program that is hard on them."""

import json
import os
import sys
import threading
import time
from pathlib import Path

from otel_infer._core import native


def our_files():
    links = list(Path("/proc/self/fd").iterdir())
    return [int(link.name) for link in links if link.resolve().name == "schedstat"]


def read_wait():
    counters = native.RunCounters(0)
    time.sleep(0.001)
    counters.stop()
    return counters.figures()[1]


def in_threads(count, then):
    """Have each read its wait, call `then` while they all live, and return what that gives."""
    results, barrier = [], threading.Barrier(count, lambda: results.append(then()))
    threads = [threading.Thread(target=lambda: (read_wait(), barrier.wait())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    while len([*Path("/proc/self/task").iterdir()]) > 1:  # A thread outlives its `join`.
        time.sleep(0.001)
    return results[0]


def take_over_our_files():
    with Path(sys.argv[1]).open("w") as own:
        return [os.dup2(own.fileno(), number) for number in our_files()]


found = {"at most": in_threads(60, lambda: len(our_files())), "after their threads": our_files()}
read_wait()
if (child := os.fork()) == 0:
    os._exit(len(our_files()))
found["in a child"] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
taken = in_threads(1, take_over_our_files)
found["reads again"] = read_wait() is not None
found["the program's"] = [os.write(number, b"x") for number in taken]
print(json.dumps(found))
