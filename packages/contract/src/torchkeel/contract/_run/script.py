"""Run a script in this process, as `python script.py` would.

The process stays the launcher's worker, with its signals, and the script's exit code is known
before the process ends. `runpy.run_path` would not do: it takes `__main__` away again, which
threads and exit handlers still need in order to pickle the script's classes.
"""

import atexit
import builtins
import importlib.machinery
import runpy
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, TracebackType


def execute(script: str, args: Sequence[str], is_module: bool) -> int:
    """Returns the exit code once the script, its threads and its exit handlers have ended."""
    code = 0
    try:
        _run_as_main(script, args, is_module)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            code = end.code or 0
        else:
            code = 1
            print(end.code, file=sys.stderr)
    except BaseException as error:
        code = 130 if isinstance(error, KeyboardInterrupt) else 1
        sys.last_value = error.with_traceback(_without_our_frames(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
    # A checkpoint may still be on its way to the disk.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return code


def _run_as_main(script: str, args: Sequence[str], is_module: bool) -> None:
    path = Path(script)
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = [script, *args]
    sys.orig_argv = [sys.executable, *(["-m"] if is_module else []), *sys.argv]
    is_file = not is_module and not path.is_dir()
    if not sys.flags.safe_path:
        home = Path.cwd() if is_module else path.resolve()
        sys.path[:1] = [str(home.parent if is_file else home)]
    if not is_file:
        name = script if is_module else "__main__"
        runpy._run_module_as_main(name, is_module)  # type: ignore[attr-defined]
        return
    main.__file__ = file = str(path.absolute())
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", file)
    exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename == __file__:
        traceback = traceback.tb_next
    return traceback
