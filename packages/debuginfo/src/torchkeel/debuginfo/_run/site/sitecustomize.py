"""Start a worker's record once its script has imported torch, and leave no other trace.

Not earlier: scripts set variables such as OMP_NUM_THREADS before that import. Any Python that the
job starts runs this file, so it uses only what old ones have.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IS_A_WORKER = os.environ.get("TORCHKEEL_DEBUGINFO_AGENT") == str(os.getppid())


def _start_record() -> Any:
    try:
        return __import__("torchkeel.debuginfo")  # The launcher has set its folder's variable.
    except Exception:  # This may be another environment. The launcher says if no record appears.
        return None


class _AfterTorch:
    _searching = False  # Another import hook may ask this one in its turn.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            from importlib.util import find_spec

            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_record(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                _start_record()

            spec.loader.exec_module = execute_and_record
        return spec


def _record_an_early_error(kind: Any, error: Any, traceback: Any) -> None:
    """A script that fails before it has imported torch should still be the one that is named."""
    _excepthook(kind, error, traceback)
    if "torch" not in sys.modules and isinstance(error, Exception) and _start_record():
        sys.modules["torchkeel.debuginfo._record.process"].process.fail(error)


_here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
sys.path[:] = [entry for entry in sys.path if entry != _here]
if "torch" in sys.modules:
    _start_record()
else:
    sys.meta_path.insert(0, _AfterTorch())
if _IS_A_WORKER:
    _excepthook, sys.excepthook = sys.excepthook, _record_an_early_error
# The user's own takes this one's place. If there is none, `site` ignores the ImportError.
del sys.modules[__name__]
__import__(__name__)
