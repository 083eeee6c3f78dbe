"""Every use of torch's private names. The rest of the package sees only what is read here."""

import contextlib
from collections.abc import Iterator

import torch


class Unreadable(Exception):
    """This torch keeps its state elsewhere. Callers say "could not check", never "all clear"."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise Unreadable(f"could not read {what} in torch {torch.__version__} ({error})") from error
