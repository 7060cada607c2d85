"""What adapters notice about a model's calls, which its runs' times and vitals do not show."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

# Each kind of symptom is named after the finding that it is evidence for.
BLOCKS_EVENT_LOOP: Final = "blocks_event_loop"  # for how long a whole call did
INPUT_COPIES: Final = "input_copies"  # The value describes the input.
NO_KV_CACHE: Final = "no_kv_cache"  # the context's length, or 0 for a generation that used a cache
PADDING: Final = "padding"  # a mask's real tokens, and all its tokens
RELOADING: Final = "reloading"  # how many earlier copies of the model were freed
TRAINING_MODE: Final = "training_mode"  # whether it is in that mode, and whether it keeps a graph

MASK_NAME: Final = "attention_mask"
MIN_MASK_TOKENS: Final = 64  # Padding in fewer costs too little to look for.
_MAX_NOTES: Final = 512
_MAX_COPIES: Final = 256


def _is_array(value: object) -> bool:
    return type(value).__name__ == "ndarray"


class Symptoms(deque[tuple[int, str, Any]]):
    """The latest notes on one model, each with its time, kind and value. The C core adds some."""

    last_launch_ns = 0  # when the latest run began whose time is only that of a launch

    def __init__(self) -> None:
        super().__init__(maxlen=_MAX_NOTES)
        self._copies: list[weakref.ref[Any]] = []

    def note(self, kind: str, value: object) -> None:
        self.append((time.monotonic_ns(), kind, value))

    def note_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Note any padding, and the inputs that must be copied. The model declares their names."""
        for name, value in inputs.items():
            if _is_array(value) and not value.flags.c_contiguous:
                self.note(INPUT_COPIES, f"the input {name[:200]!r} is an array with strides")
            elif isinstance(value, list | tuple):
                self.note(INPUT_COPIES, f"the input {name[:200]!r} is a list")
        # A mask of floats is added to the scores. A decode's also covers what is in the cache.
        mask: Any = inputs.get(MASK_NAME)
        is_mask = _is_array(mask) and mask.ndim == 2 and mask.dtype.kind in "biu"
        if is_mask and getattr(inputs.get("input_ids"), "shape", mask.shape) == mask.shape:
            self.note_mask(mask.shape, lambda: int((mask != 0).sum()))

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

    def note_load(self) -> None:
        """Note a load after a run, unless the objects that hold the model tell more than that."""
        if not self._copies:
            self.note(RELOADING, 1)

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
