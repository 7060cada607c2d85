"""Writes quantities for people."""


def duration(nanoseconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        value = nanoseconds / size
        if abs(value) >= 0.9995:
            decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{decimals}f} {unit}"
    return f"{nanoseconds:.0f} ns"
