"""Mends the strings that PyTorch's profiler writes without escaping them, and nothing else."""

import re
from typing import Final

import msgspec

_CATEGORIES: Final = rb"cpu_op|user_annotation|gpu_user_annotation|python_function|Operator"
# After a quote. Unless `pid` comes next, the file is not as PyTorch laid it out.
_NAME_IS_OVER: Final = rb',\s*+"\w++":|\s*+\}\s*+[,\]]|cat":'
_FAULTS: Final = (
    re.compile(
        rb'("cat": "(?:%b)",\s*+"name": ")((?:[^"\n]++|"(?!%b))*+)(?=",\s*+"pid": )'
        % (_CATEGORIES, _NAME_IS_OVER)
    ),
    # Windows paths.
    re.compile(rb'("(?:traceName|Call stack)": ")([^"\n]*+)(?<!\\)(?=")'),
)
_AS_WRITTEN: Final = str.maketrans(
    {"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)


def frame_name(decoded: str) -> str:
    r"""A Windows path such as `torch\nn\functional.py` happens to be valid JSON, of other text."""
    return decoded.translate(_AS_WRITTEN)


def _is_sound(text: bytes) -> bool:
    try:
        msgspec.json.decode(b'"%b"' % text.decode(errors="replace").encode(), type=str)
    except ValueError:
        return False
    return True


def escape_names(text: bytes | bytearray) -> tuple[bytes, str | None]:
    """The text, and one of the names that were mended, if any was."""
    mended: list[str] = []

    def escape(match: re.Match[bytes]) -> bytes:
        if _is_sound(match[2]):
            return match[0]
        mended.append(match[2].decode(errors="replace"))
        return match[1] + msgspec.json.encode(mended[-1])[1:-1]

    text = bytes(text)
    for fault in _FAULTS:
        text = fault.sub(escape, text)
    return text, mended[0][:80] if mended else None
