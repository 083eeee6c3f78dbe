"""Wrap a method of one object, and leave its class alone."""

import functools
from collections.abc import Callable
from typing import Any

from torchkeel.state._errors import StateError


def wrap(holder: Any, name: str, hook: Callable[..., Any]) -> None:
    """`hook` is called in the method's place, with the method as its first argument."""
    if not hasattr(holder, name):
        raise StateError(
            f"attach() needs {type(holder).__name__}.{name}, which this release does not have",
            "use a release of the trainer that the guide lists",
        )
    stock = getattr(holder, name)

    @functools.wraps(stock)
    def method(*args: Any, **options: Any) -> Any:
        return hook(stock, *args, **options)

    setattr(holder, name, method)
