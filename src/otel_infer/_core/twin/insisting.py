"""Finishes a clean-up that a signal handler's exception cuts short."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def insisting(method: Method, /) -> Method:
    """If the method raises, call it once more, and then raise. It must be safe to repeat.

    Python runs signal handlers as a function begins, before any `try` in it. Only the C core's
    version, which is no Python function, closes that gap.
    """

    @functools.wraps(method)
    def insist(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException:
            method(*arguments)
            raise

    return cast(Method, insist)
