"""What adapters notice about a model's calls, which its runs' times and vitals do not show."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

# Each kind of symptom is named after the finding that it is evidence for.
INPUT_COPIES: Final = "input_copies"  # The value describes the input.
NO_KV_CACHE: Final = "no_kv_cache"  # the context's length, or 0 for a step that used a cache
PADDING: Final = "padding"  # a mask's real tokens, and all its tokens
RELOADING: Final = "reloading"  # how many earlier copies of the model were freed
TRAINING_MODE: Final = "training_mode"  # whether it is in that mode, and whether it keeps a graph

MASK_NAME: Final = "attention_mask"
MIN_MASK_TOKENS: Final = 64  # Padding in fewer costs too little to look for.
_MAX_NOTES: Final = 512
_MAX_COPIES: Final = 256


class Symptoms(deque[tuple[int, str, Any]]):
    """The latest notes on one model, each with its time, kind and value. The C core adds some."""

    def __init__(self) -> None:
        super().__init__(maxlen=_MAX_NOTES)
        self._copies: list[weakref.ref[Any]] = []

    def note(self, kind: str, value: object) -> None:
        self.append((time.monotonic_ns(), kind, value))

    def note_input(self, name: str, value: Any) -> None:
        """Note an input, by a name that the model declares, if it must be copied or is a mask."""
        is_array = type(value).__name__ == "ndarray"
        if isinstance(value, list | tuple) or (is_array and not value.flags.c_contiguous):
            kind = "an array with strides" if is_array else "a list"
            self.note(INPUT_COPIES, f"the input {name[:200]!r} is {kind}")
        if name == MASK_NAME and is_array and value.ndim == 2:
            self.note_mask(value.shape, lambda: int((value != 0).sum()))

    def note_mask(self, shape: Sequence[int], count_real: Callable[[], int]) -> None:
        """Count the real tokens in an attention mask, if it is large enough to be worth that."""
        if shape[1] > 1 and (tokens := shape[0] * shape[1]) >= MIN_MASK_TOKENS:
            self.note(PADDING, (count_real(), tokens))

    def note_copy(self, loaded: object) -> None:
        """Note an object that holds the model. A pool of them is no symptom, since it lives on."""
        before = self._copies
        living = [copy for copy in before if copy() is not None]
        if freed := len(before) - len(living):
            self.note(RELOADING, freed)
        if not any(copy() is loaded for copy in living):
            living.append(weakref.ref(loaded))
        self._copies = living[-_MAX_COPIES:]

    def between(self, start_ns: int, end_ns: int) -> dict[str, list[Any]]:
        """Return the values that were noted between two times, by their kind."""
        found: dict[str, list[Any]] = {}
        for at_ns, kind, value in list(self):
            if start_ns <= at_ns <= end_ns:
                found.setdefault(kind, []).append(value)
        return found


class SymptomsByModel(weakref.WeakValueDictionary[str, Symptoms]):
    """Gives all that run under one model's name the same notes."""

    def of(self, model: str) -> Symptoms:
        return self.setdefault(model, Symptoms())
