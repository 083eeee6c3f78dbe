"""Files that `torch.save` or `pickle.dump` wrote."""

import contextlib
import io
import mmap
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkeel.state import _pickles, _upstream
from torchkeel.state._checkpoints import skim
from torchkeel.state._errors import StateError, is_out_of_memory, out_of_memory
from torchkeel.state._schema.loader import MARKER
from torchkeel.state._values import brief

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_DESCRIPTOR = b"PK\x07\x08"
"""Follows a record, and is followed by its checksum."""
_OLD_TORCH = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]
MAX_PICKLE_BYTES = 2**31


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn whatever a damaged or hostile file provokes into a `StateError`."""
    try:
        yield
    except StateError:
        raise
    except _pickles.ForbiddenError as error:
        raise StateError(
            f"loading it needs {error}, which could run code",
            "pass `trust` if you know where the file came from",
            str(place),
        ) from None
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise unreadable(error, place) from None
    except ImportError as error:
        raise StateError(
            f"{error}", "run where the job's code can be imported", str(place)
        ) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory("read it", place) from None
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        raise StateError(
            f"the file is truncated or damaged ({reason})",
            "copy it again, or use another checkpoint",
            str(place),
        ) from error


def unreadable(error: OSError, place: object) -> StateError:
    return StateError(f"cannot be read: {error.strerror}", "check the path", str(place))


def checked_path(name: str, path: object) -> Path:
    """An argument that must be a path."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise StateError(f"`{name}` should be a path, found {brief(path)}")
    return Path(text)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def may_hold_state(path: Path) -> bool:
    """Decided without unpickling, so that the weights beside a state cost nothing."""
    marker = MARKER.encode()
    with contextlib.suppress(OSError, zipfile.BadZipFile, RuntimeError):
        if (head := _head(path)).startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if entry.filename.endswith("/data.pkl") and entry.file_size <= MAX_PICKLE_BYTES:
                        return marker in archive.read(entry)
        elif head.startswith(_PICKLE):
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw,
            ):
                return raw.find(marker) >= 0
    return False


def is_cut_short(path: Path) -> bool:
    """A file of `torch.save` that lacks its end, so that nobody can tell what it held."""
    with contextlib.suppress(OSError):
        return _head(path).startswith(_ZIP) and not zipfile.is_zipfile(path)
    return False


@dataclass(frozen=True, slots=True)
class File:
    """A file's content. It is written back the way that it was saved."""

    path: Path
    tree: Any
    plain_pickle: bool = False
    skimmed: bool = False
    """The tree is an outline, whose objects have yet to be built. It cannot be written."""

    def write(self, tree: Any, target: Path) -> list[Path]:
        with target.open("xb") as file:
            if self.plain_pickle:
                pickle.dump(tree, file)
            else:
                torch.save(tree, file)
        return [target]


def read_file(path: Path, trust: bool, whole: bool = True) -> File:
    """Unless it is wanted `whole`, a file is only skimmed where that is possible."""
    with reading(path):
        if not path.is_file():
            path.stat()
            raise StateError("expected a file or a folder", "check the path", str(path))
        head = _head(path)
        if head.startswith(_ZIP):
            if (raw := _archived_pickle(path)) is None:
                return File(path, None)
            if skimmed := _skim(path, raw, trust, whole, zipped=True):
                return skimmed
            return File(path, _pickles.torch_load(path, trust))
        if not head.startswith(_PICKLE):
            found = "another format" if head else "an empty one"
            raise StateError(
                f"expected a file of torch.save or pickle, found {found}",
                "pass the checkpoint itself, uncompressed",
                str(path),
            )
        _limit(path.stat().st_size, path)
        raw = path.read_bytes()
        try:
            if _OLD_TORCH in head:
                return File(path, _pickles.torch_load(io.BytesIO(raw), trust))
            if MARKER.encode() in raw and (skimmed := _skim(path, raw, trust, whole, zipped=False)):
                return skimmed
            return File(path, _pickles.loads(raw, trust), plain_pickle=True)
        except _pickles.ForbiddenError as error:
            if MARKER.encode() in raw:
                raise
            raise StateError(
                f"no loader state was found, and loading it needs {error}, which could run code",
                "pass the checkpoint that holds a StatefulDataLoader's state_dict()",
                str(path),
            ) from None


def _archived_pickle(path: Path) -> bytes | None:
    """With its checksum tested. None for an archive that `torch.save` did not write."""
    with contextlib.suppress(RuntimeError), path.open("rb") as file:
        archive = _upstream.archive_reader(path)
        if archive.has_record("constants.pkl"):
            raise StateError(
                "no loader state was found in this TorchScript program", None, str(path)
            )
        if hasattr(archive, "get_record_size"):
            _limit(archive.get_record_size("data.pkl"), path)
            raw: bytes = archive.get_record("data.pkl")
            file.seek(archive.get_record_offset("data.pkl") + len(raw))
            if file.read(8) == _DESCRIPTOR + zlib.crc32(raw).to_bytes(4, "little"):
                return raw
    # It was packed by another tool or is damaged, or torch is 2.10 and cannot tell the size.
    with zipfile.ZipFile(path) as repacked:
        for entry in repacked.infolist():
            if entry.filename.endswith("/data.pkl"):
                _limit(entry.file_size, path)
                return repacked.read(entry)
    return None


def _skim(path: Path, raw: bytes, trust: bool, whole: bool, zipped: bool) -> File | None:
    """A file with no state is always skimmed, since nothing in it needs building or trust."""
    has_state = MARKER.encode() in raw
    if whole and has_state:
        return None
    try:
        outline = skim.outline(raw, zipped, check=has_state)
        return File(path, outline, not zipped, skimmed=True)
    except _pickles.ForbiddenError:
        if not trust:
            raise
        return None
    except skim.HiddenContentError:
        return None


def _limit(size: int, path: Path) -> None:
    if size > MAX_PICKLE_BYTES:
        raise StateError(
            f"it holds a pickle of {size} bytes, over the limit of {MAX_PICKLE_BYTES}",
            "save it with torch.save, which keeps tensors outside the pickle",
            str(path),
        )
