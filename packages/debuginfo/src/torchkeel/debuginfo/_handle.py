"""Undoing what an opt-in call did."""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self


class Handle:
    """Undoes the call that returned it: `close()` it, or use it in a `with`.

    Dropping a handle undoes nothing.
    """

    def __init__(self, undo: Callable[[BaseException | None], object]) -> None:
        self._undo = [undo]

    def close(self) -> None:
        """Undo the call. Closing again does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        while self._undo:
            self._undo.pop()(error)


class Patches(contextlib.ExitStack[None]):
    """Methods replaced until `close()`."""

    def wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        """Have `owner.name(...)` call `around(original, ...)`."""
        raw = vars(owner)[name]
        original = getattr(owner, name)
        active = True

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if active else original(*args, **kwargs)

        def undo() -> None:
            nonlocal active
            # If another library has patched on top, ours stays in its chain, switched off.
            active = False
            if vars(owner)[name] is replacement:
                setattr(owner, name, raw)

        replacement = staticmethod(patched) if isinstance(raw, staticmethod) else patched
        setattr(owner, name, replacement)
        self.callback(undo)


class SharedPatches:
    """Patches that stay until the last of their handles is closed."""

    def __init__(self, apply: Callable[[Patches], None]) -> None:
        self._apply = apply
        self._patches = Patches()
        self._users = 0
        self._lock = threading.Lock()

    def acquire(self) -> Handle:
        with self._lock:
            if not self._users:
                with Patches() as patches:
                    self._apply(patches)
                    self._patches = patches.pop_all()
            self._users += 1
        return Handle(self._release)

    def _release(self, _: BaseException | None) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.close()
