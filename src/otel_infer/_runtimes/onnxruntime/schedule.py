"""Decides which runs are profiled to learn their shapes: as few as will do."""

import time
from dataclasses import dataclass
from typing import Final

from otel_infer._runtimes.onnxruntime.signatures import Signature
from otel_infer._util import process

# A decoder's inputs grow with every step, so new signatures may never stop coming.
_BURST: Final = 128
_SECONDS_A_PROFILE: Final = 5
_PROFILES_A_SIGNATURE: Final = 4  # Its runs may take different branches.
_SIGNATURES_KEPT: Final = 4096
_MOST_NODES: Final = 12_000  # A long Loop would write a huge profile, and take 20 times as long.


@dataclass(slots=True)
class _State:
    due: bool = True
    learned: bool = False
    profiles: int = 0
    under_way: bool = False


class Schedule:
    """It takes no lock: a race between threads costs a profile too many or too few."""

    def __init__(self, must_learn: bool) -> None:
        self.under_way: set[object] = set()  # profiles that are written, but not yet read
        self._must_learn = must_learn  # True until a profile has told which provider runs a node
        self._states: dict[Signature, _State] = {}
        self._next_token_at = time.monotonic() - _BURST * _SECONDS_A_PROFILE
        self._last_count = 0
        process.watch_forks(self)

    def _after_fork(self) -> None:
        """The parent reads the profiles that were under way."""
        self.under_way = set()
        for state in self._states.values():
            state.under_way = False

    def is_content(self, signature: Signature) -> bool:
        """A quick way to know that `take_turn` would refuse."""
        state = self._states.get(signature)
        return state is not None and not state.due

    def take_turn(self, signature: Signature, picked: bool) -> bool:
        """Whether to profile this run.

        The first with a new signature is profiled only if it is `picked` for export. Otherwise it
        may be the slow one, whose times should be true, and the signature may never come again.
        """
        state = self._states.get(signature)
        if state is None:
            due = picked or (self._must_learn and not self.under_way)
        else:
            due = state.due and not state.under_way and state.profiles < _PROFILES_A_SIGNATURE
        if not due or self._last_count > _MOST_NODES:
            return False
        now = time.monotonic()
        earliest = max(self._next_token_at, now - (_BURST - 1) * _SECONDS_A_PROFILE)
        if earliest > now:
            return False
        self._next_token_at = earliest + _SECONDS_A_PROFILE
        state = self._state(signature)
        state.under_way = True
        state.profiles += 1
        return True

    def turn_ended(self, signature: Signature, failed: bool) -> None:
        state = self._state(signature)
        state.under_way = False
        if failed:  # Bad requests must not use up the turns that a good one needs.
            state.due = False
            state.profiles -= 1

    def saw(self, signature: Signature, node_count: int, failed: bool) -> None:
        self._last_count = node_count
        state = self._states.get(signature) or self._state(signature)
        state.due = state.due or not (failed or state.learned)

    def lacks(self, signature: Signature) -> None:
        """A run that succeeded was exported without its shapes."""
        self._state(signature).due = True

    def learned(self, signature: Signature, whole: bool) -> None:
        state = self._state(signature)
        state.due, state.learned = False, state.learned or whole
        self._must_learn = False

    def forget(self) -> None:
        self._states = {}

    def _state(self, signature: Signature) -> _State:
        if signature not in self._states and len(self._states) >= _SIGNATURES_KEPT:
            self.forget()
        return self._states.setdefault(signature, _State())
