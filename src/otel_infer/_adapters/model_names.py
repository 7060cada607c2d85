"""Names for the models that nobody has named."""

import itertools
import os
import re
from collections.abc import Hashable
from pathlib import Path, PurePath
from typing import Final

from otel_infer._util.log import warn
from otel_infer._util.text import encodable

_MOST_MODELS: Final = 1024


def hub_id(path: str) -> str | None:
    """The model's id, if the path leads into Hugging Face's cache."""
    found = re.search(r"models--([^/\\]+)[/\\]snapshots", path)
    return found[1].replace("--", "/") if found else None


def model_id(name_or_path: str) -> str:
    """What a model was loaded by: its id on the hub, or else the name of its folder."""
    is_folder = PurePath(name_or_path).is_absolute() or name_or_path.startswith(".")
    own = PurePath(os.path.abspath(name_or_path)).name if is_folder else name_or_path  # noqa: PTH100
    return encodable(hub_id(name_or_path) or own.rstrip("/"))


class ModelNames:
    """Gives different models different names. It needs no lock, as `setdefault` is one step."""

    def __init__(self) -> None:
        self._owners: dict[str, Hashable] = {}

    def distinct(self, identity: Hashable, usual: str, *others: str | None) -> str:
        """The first of the names that no other model has, or else the usual one with a number."""
        numbered = (f"{usual} #{number}" for number in itertools.count(2))
        for name in itertools.chain([usual], filter(None, others), numbered):
            if len(self._owners) >= _MOST_MODELS and name not in self._owners:
                break
            if self._owners.setdefault(name, identity) == identity:
                return name
        warn("over %d models have been seen, so further ones share names", _MOST_MODELS)
        return f"{usual} #more"

    def of_file(self, path: str | os.PathLike[str], usual: str, device: str = "") -> str:
        """Name a model by its file. Most are called `model`, so a second gets its folder too."""
        file = Path(path).absolute()
        by_id = (model := hub_id(str(file))) and encodable(f"{model}/{usual}")
        folders = (f"{'/'.join(file.parts[-1 - count : -1])}/{usual}" for count in (1, 2, 3))
        return self.distinct((file.resolve(), device), usual, by_id, *map(encodable, folders))
