"""What the user has said of a file."""

from typing import NamedTuple


class NoSuchRunError(Exception):
    """No slice or span has the name that `--run` gives."""


class Asked(NamedTuple):
    model: str  # or else the file's name
    model_was_given: bool
    run: str | None  # the name of the slices or spans that are runs

    def model_of(self, name: str) -> str:
        """For a run whose slice names its model."""
        return self.model if self.model_was_given or not name else name
