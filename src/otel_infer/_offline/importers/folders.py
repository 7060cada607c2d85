"""The one file that a folder stands for."""

from pathlib import Path
from typing import Final

from otel_infer._util.errors import ProfileError

_OURS: Final = "trace.json"
# In order of preference, since JAX writes one profile in several forms. The last is only there so
# that its message is given.
_FORMS: Final = ("*.trace.json.gz", "*.trace.json", "perfetto_trace.json.gz", "*.xplane.pb")
# TensorBoard's layout is LOGDIR/[RUN/]plugins/profile/TIME/, and any level of it may be named.
_PLACES: Final = (".", "*", "profile/*", "plugins/profile/*", "*/plugins/profile/*")


def _profiles(folder: Path) -> list[Path]:
    """The newest is last."""
    found: dict[Path, list[Path]] = {}
    for form in reversed(_FORMS):
        files = [file for place in _PLACES for file in folder.glob(f"{place}/{form}")]
        of_this_form: dict[Path, list[Path]] = {}
        for file in filter(Path.is_file, files):
            of_this_form.setdefault(file.parent, []).append(file)
        found |= of_this_form
    # A profile's folder is named for its time, which unlike a file's time survives a copy.
    return sorted(
        (file for files in found.values() for file in files),
        key=lambda file: (file.parent.name, file.stat().st_mtime_ns, file.name),
    )


def resolve(path: Path) -> Path:
    """A folder stands for our trace there, or else for the newest of a profiler's."""
    if not path.is_dir():
        return path
    if (path / _OURS).exists():
        return path / _OURS
    if profiles := _profiles(path):
        return profiles[-1]
    raise ProfileError(f"{path}: the folder holds no {_OURS} and no profiler's trace; name a file")


def log_name(file: Path) -> str:
    """The folder above `plugins/profile/TIME`, whose files are named only after their host."""
    parts = file.absolute().parts
    return parts[-5] if len(parts) > 5 and parts[-4:-2] == ("plugins", "profile") else ""


def passed_over(path: Path) -> list[str]:
    """Warnings of what else a folder holds."""
    if not path.is_dir():
        return []
    if (path / _OURS).exists():
        others = len(list(path.glob("trace.*.json")))
        unread = f"{others} rotated or other processes' traces are not read"
        return [f"{path}: {unread}; name them, as in {path / 'trace*.json'}"] if others else []
    profiles = _profiles(path)
    if len(profiles) < 2:
        return []
    return [f"{path}: of its {len(profiles)} profiles, only the newest is read: {profiles[-1]}"]
