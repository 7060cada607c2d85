"""Makes users' text safe to encode and to print, and writes durations for people."""

import re

ATTRIBUTE_BYTES = 2048  # Tempo cuts an attribute there, wherever that falls.
# An underscore within a word, as in most names, has no meaning.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold and protobuf refuses."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(error: BaseException) -> str:
    """Return the cause of an error on one line, without the path that an OSError repeats."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split()) or type(error).__name__


def markdown_cell(text: str) -> str:
    """Escape text so that it stays text in a Markdown table."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def truncate_attribute(text: str) -> str:
    """Make text encodable, and cut off its end if it is too long for an attribute."""
    encoded = encodable(text).encode()
    if len(encoded) > ATTRIBUTE_BYTES:
        encoded = encoded[: ATTRIBUTE_BYTES - 3] + b"..."
    return encoded.decode(errors="ignore")


def truncate_middle(text: str, most: int) -> str:
    """Make text encodable, and cut out its middle if it has more bytes than `most`.

    A stack trace begins with its first cause and ends at the fault, so both ends are kept.
    """
    encoded = encodable(text).encode()
    if len(encoded) > most:
        encoded = encoded[: most // 3] + b"..." + encoded[most // 3 + 3 - most :]
    return encoded.decode(errors="ignore")


def counted(count: float, noun: str = "run") -> str:
    """Write a number with its noun, in the singular or the plural."""
    return f"1 {noun}" if count == 1 else f"{count:.12g} {noun}s"


def duration(nanoseconds: float) -> str:
    """Format a duration with three significant digits, in the unit that suits it."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        value = nanoseconds / size
        if abs(value) >= 0.9995:
            decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{decimals}f} {unit}"
    return f"{nanoseconds:.0f} ns"
