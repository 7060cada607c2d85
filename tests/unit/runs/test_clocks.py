"""A run's offset from the wall clock."""

from types import SimpleNamespace

from otel_infer._run import spans


def test_a_pause_between_the_two_clocks_does_not_shift_a_span(monkeypatch):
    clock = SimpleNamespace(now=0, pauses=[5_000_000])

    def time_ns():
        wall_ns = clock.now + 10**18
        clock.now += clock.pauses.pop() if clock.pauses else 0
        return wall_ns

    faked = SimpleNamespace(time_ns=time_ns, monotonic_ns=lambda: clock.now)
    monkeypatch.setattr(spans, "time", faked)
    wall_ns, now_ns = spans._read_clocks()
    assert wall_ns - now_ns == 10**18
