"""Real disturbances, each made to add about a given time to one run."""

import gc
import mmap
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

Work = Callable[[], object]


def seconds_of(work: Work, times: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return sorted(once() for _ in range(times))[times // 2]


def spin(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(2000))


def touch_new_memory(pages: int) -> None:
    with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(pages)


class Plants:
    """Enter it once the models are loaded, since it takes the heap so far out of collections."""

    def __enter__(self) -> "Plants":
        gc.collect()
        gc.freeze()
        heap = [[] for _ in range(200_000)]
        self._a_list = seconds_of(gc.collect) / len(heap)
        self._a_page = seconds_of(lambda: touch_new_memory(4000)) / 4000
        self._an_addition = seconds_of(lambda: sum(range(10**6))) / 10**6
        self._requests: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._done = threading.Semaphore(0)
        threading.Thread(target=self._serve, name="neighbour").start()
        self._cores = sorted(os.sched_getaffinity(0))
        self._rivals: dict[int, list[subprocess.Popen[bytes]]] = {core: [] for core in self._cores}
        return self

    def __exit__(self, *exception: object) -> None:
        self._requests.put(None)
        for rivals in self._rivals.values():
            for rival in rivals:
                rival.kill()
                rival.wait()
        os.sched_setaffinity(0, self._cores)
        gc.enable()
        gc.unfreeze()

    def _rival(self, core: int) -> subprocess.Popen[bytes]:
        code = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
        rival = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        with rival.stdout as started:
            started.readline()
        rival.send_signal(signal.SIGSTOP)
        return rival

    def _serve(self) -> None:
        while work := self._requests.get():
            work()
            self._done.release()

    @contextmanager
    def on_another_thread(self, work: Work, when: Callable[[Work], object]) -> Iterator[None]:
        """`when` is given what starts it. It then runs as soon as the GIL is free."""
        when(lambda: self._requests.put(work))
        yield
        self._done.acquire()

    @contextmanager
    def busy_processes(self, cores: int, count: int = 2) -> Iterator[None]:
        """They are spread over the cores that the process may use meanwhile."""
        used, rivals = self._cores[:cores], []
        for place, core in enumerate(used):
            own, wanted = self._rivals[core], len(range(place, count, len(used)))
            own += [self._rival(core) for _ in range(wanted - len(own))]
            rivals += own[:wanted]
        os.sched_setaffinity(0, used)
        for rival in rivals:
            rival.send_signal(signal.SIGCONT)
        spin(0.005)  # This uses up the head start that the scheduler gives.
        yield
        for rival in rivals:
            rival.send_signal(signal.SIGSTOP)
        os.sched_setaffinity(0, self._cores)

    @contextmanager
    def other_calls(self, pool: ThreadPoolExecutor, call: Work, count: int = 6) -> Iterator[None]:
        """Keep so many other threads making a call, from just before the block until its end."""
        stop, begun = threading.Event(), threading.Barrier(count + 1)

        def keep_calling() -> None:
            begun.wait()
            while not stop.is_set():
                call()

        callers = [pool.submit(keep_calling) for _ in range(count)]
        begun.wait()
        spin(0.005)  # This uses up the head start that the scheduler gives.
        yield
        stop.set()
        wait(callers)

    def collection(self, seconds: float) -> Work:
        self._heap = []
        gc.collect()
        gc.freeze()
        gc.disable()
        self._heap: list[list[int]] = [[] for _ in range(int(seconds / self._a_list))]

        def collect() -> None:
            gc.collect()
            gc.enable()

        return collect

    def holding_the_gil(self, seconds: float) -> Work:
        return lambda: sum(range(int(seconds / self._an_addition)))

    def page_faults(self, seconds: float) -> Work:
        return lambda: touch_new_memory(int(seconds / self._a_page))
