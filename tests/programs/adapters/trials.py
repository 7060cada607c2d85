"""Trials that go wrong, each in its own way. `run_trial` calls one with the runtime's module."""

import atexit
import os
import signal


def fail(_):
    raise ValueError("no")


def crash(_):
    os.abort()


def crash_at_exit(_):
    atexit.register(os.abort)


def hang(_):
    signal.setitimer(signal.ITIMER_REAL, 0.01)  # in place of the trial's own, longer, alarm
    while True:
        signal.pause()


def print_a_lot(_, number):
    print("{}" * 99999)
    os.write(2, bytes(200_000))
    return [number]
