"""Percentiles of durations, in constant memory.

`statistics.quantiles` needs every sample, which a service cannot keep. The SDK's exponential
histogram is private, and gives no percentiles.
"""

import math
from typing import Final

_BUCKETS_PER_DOUBLING: Final = 64  # so within 0.6%, and at most 4,096 buckets


class Histogram:
    def __init__(self) -> None:
        self.count = self.total = self.least = self.most = 0
        self._buckets: dict[int, int] = {}

    def add(self, nanoseconds: int) -> None:
        self.least = min(self.least, nanoseconds) if self.count else nanoseconds
        self.most = max(self.most, nanoseconds)
        self.count += 1
        self.total += nanoseconds
        bucket = round(math.log2(max(nanoseconds, 1)) * _BUCKETS_PER_DOUBLING)
        self._buckets[bucket] = self._buckets.get(bucket, 0) + 1

    def percentile(self, share: float) -> int:
        """Estimate the least duration that this share of the samples do not exceed."""
        return self._duration_at(self._bucket_of(share))

    def ceiling(self, share: float) -> int:
        """Return a duration that this share of the samples surely do not exceed."""
        return self._duration_at(self._bucket_of(share) + 0.5)

    def _bucket_of(self, share: float) -> int:
        remaining, bucket = math.ceil(share * self.count), 0
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                break
        return bucket

    def _duration_at(self, place: float) -> int:
        return min(max(round(2 ** (place / _BUCKETS_PER_DOUBLING)), self.least), self.most)
