"""Have signals write the stack to the record, also in a process that cannot run Python.

A Python handler would not run in a process that is stuck or has crashed; faulthandler's does.
"""

import contextlib
import ctypes
import faulthandler
import signal
import sys
import weakref

from torchkeel.debuginfo._record.file import LockedFile


class _Target:
    """faulthandler holds this for as long as crashes are reported to the record."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor


class SignalWatch:
    """SIGTERM and a crash write a stack, and then do what they did before.

    `stack_signal` writes one and does nothing else. A reader sends it to learn where a process
    stands that holds the GIL.
    """

    def __init__(self, file: LockedFile) -> None:
        self._descriptor = file.descriptor
        self._register()
        # There is one handler of crashes, and a job that has set it keeps its own output.
        target = _Target(file.descriptor)
        self._target = weakref.ref(target)
        if not faulthandler.is_enabled():
            faulthandler.enable(target)
        self._stack_signal: int | None = None
        if sys.platform == "linux" and signal.getsignal(signal.SIGRTMIN + 9) == signal.SIG_DFL:
            self._stack_signal = signal.SIGRTMIN + 9
            faulthandler.register(self._stack_signal, file.stack_descriptor)

    @property
    def stack_signal(self) -> int | None:
        """None once the job has a use of its own for it."""
        if self._stack_signal and signal.getsignal(self._stack_signal) != signal.SIG_DFL:
            self._stack_signal = None
        return self._stack_signal

    @property
    def sees_crashes(self) -> bool:
        return self._target() is not None

    def _register(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)
        # The signal may land on one of torch's threads, where only a dump of all writes a line.
        # But that reads running threads unlocked, so spare a process that means to live on.
        doomed = self._handler == signal.SIG_DFL
        faulthandler.register(signal.SIGTERM, self._descriptor, all_threads=doomed, chain=True)

    def stay_in_front(self) -> None:
        """Trainers install a handler later, in place of ours."""
        if signal.getsignal(signal.SIGTERM) != self._handler:
            self._unregister()
            self._register()

    def close(self) -> None:
        self._unregister()
        if self.sees_crashes:
            faulthandler.disable()
        if self.stack_signal is not None:
            faulthandler.unregister(self.stack_signal)

    def _unregister(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handler:
            faulthandler.unregister(signal.SIGTERM)
            return
        # Unregistering would put the first handler back over the new one. Only libc can restore
        # that from any thread. The buffer is larger than any system's struct sigaction.
        with contextlib.suppress(AttributeError, OSError):
            sigaction = ctypes.PyDLL(None).sigaction
            action = ctypes.create_string_buffer(512)
            if sigaction(signal.SIGTERM, None, action) == 0:
                faulthandler.unregister(signal.SIGTERM)
                sigaction(signal.SIGTERM, action, None)
