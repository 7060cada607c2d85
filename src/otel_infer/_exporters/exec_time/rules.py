"""onert's rules for one entry: the times of one operation on one backend, by size."""

from bisect import bisect_left
from typing import Final

UNSUPPORTED: Final = 2**31 - 1
MAX_SIZE: Final = 2**32 - 1

MOST_SIZES: Final = 64

Times = dict[int, int]
Key = tuple[str, str, bool]  # backend, operation, quantized


def update(times: Times, size: int, time_us: int) -> None:
    # An unsupported entry has one pair, so its first time tells.
    if UNSUPPORTED in (time_us, next(iter(times.values()), None)):
        times.clear()
        times[size] = UNSUPPORTED
    elif size in times:
        times[size] = (times[size] + time_us) // 2
    else:
        times[size] = time_us
        if len(times) > MOST_SIZES:
            del times[_most_crowded(sorted(times))]


def _most_crowded(sizes: list[int]) -> int:
    """The size whose neighbours are nearest by ratio, so those kept spread over the range."""
    neighbours = zip(sizes, sizes[1:], sizes[2:], strict=False)
    return min(((above + 1) / (below + 1), size) for below, size, above in neighbours)[1]


def lookup(times: Times, size: int) -> int | None:
    if size in times:
        return times[size]
    if len(times) < 2:
        return next(iter(times.values()), None)
    sizes = sorted(times)
    upper = min(max(bisect_left(sizes, size), 1), len(sizes) - 1)
    low, high = sizes[upper - 1], sizes[upper]
    rise = (size - low) * (times[high] - times[low])
    toward_zero = abs(rise) // (high - low) * (1 if rise >= 0 else -1)
    estimate = times[low] + toward_zero
    if estimate < 0 and size > high:
        return times[low]
    return max(estimate, 1)
