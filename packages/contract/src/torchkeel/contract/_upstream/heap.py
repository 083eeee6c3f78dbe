"""Search the objects of the process. Nothing on a module or a tensor leads to what holds it."""

import contextlib
import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap, tee
from typing import Any

from torch import nn


def instances(cls: type) -> list[Any]:
    # One call into C, so that no other thread runs while all objects are held: it could be filling
    # a tuple, which fails if someone else has a reference. `isinstance` would wake lazy proxies.
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(issubclass, map(type, again), repeat(cls))))


@contextlib.contextmanager
def thawed(module: nn.Module) -> Iterator[None]:
    """If `gc.freeze()` has hidden this module from searches, lift the freeze for one block.

    Python can only freeze all objects or none, so the newer ones end up frozen as well.
    """
    # `gc.get_freeze_count()` cannot tell: Python 3.12 starts with frozen objects of its own.
    if not gc.get_freeze_count() or any(each is module for each in gc.get_referrers(type(module))):
        yield
        return
    gc.unfreeze()
    try:
        gc.collect()
        yield
    finally:
        gc.freeze()
