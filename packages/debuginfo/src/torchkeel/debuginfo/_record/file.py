"""Create the record's file, and hold it."""

import contextlib
import fcntl
import mmap
import os
import re
import socket
from pathlib import Path

from torchkeel.debuginfo import _layout

_NETWORKED = re.compile(r"nfs|lustre|gpfs|ceph|beegfs|cifs|smb|weka|panfs|fuse|9p|virtiofs")


class RecordFile:
    """A mapped file, locked for as long as this process lives."""

    def __init__(self, directory: Path, identifier: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
        self.path = directory / f"{host}-{os.getpid()}-{identifier}{_layout.SUFFIX}"
        # Readers pass over a name with a dot in front, and so never meet a half-made record.
        self._draft = self.path.with_name(f".{self.path.name}")
        self.descriptor = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self.locked = self._lock()
            # Allocate it all now: writing to a sparse mapping on a full disk is a SIGBUS.
            rest = _layout.HEADER.pack(_layout.MAGIC, _layout.VERSION).ljust(_layout.SIZE, b"\0")
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
            self.networked = _is_networked(directory)
            if self.networked:
                os.fsync(self.descriptor)  # Only now does a server report that it is full.
            os.lseek(self.descriptor, _layout.SIGNAL, os.SEEK_SET)
            self.inode = os.fstat(self.descriptor).st_ino
            self.memory = mmap.mmap(self.descriptor, _layout.SIZE)
        except OSError:
            os.close(self.descriptor)
            self._draft.unlink(missing_ok=True)
            raise

    def _lock(self) -> bool:
        # Not lockf, which is lost when any code of this process closes the file, as a reader would.
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def publish(self) -> None:
        self._draft.rename(self.path)

    def discard(self) -> None:
        self.close()
        self._draft.unlink(missing_ok=True)

    def send(self) -> None:
        """Other hosts see a mapping's pages only once they have been written to the server."""
        if self.networked:
            with contextlib.suppress(OSError):
                os.fsync(self.descriptor)

    def close(self) -> None:
        self.memory.close()
        os.close(self.descriptor)


def _is_networked(directory: Path) -> bool:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return False
    kinds = {fields[1]: fields[2] for line in lines if len(fields := line.split()) > 2}
    place = directory.resolve()
    kind = next((kinds[str(p)] for p in (place, *place.parents) if str(p) in kinds), "")
    return bool(_NETWORKED.match(kind))
