"""A `torch.distributed.checkpoint` folder. Only the loaders' items are read or written."""

import contextlib
import dataclasses
import io
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch

from torchkeel.state import _pickles, _upstream
from torchkeel.state._checkpoints.files import MAX_PICKLE_BYTES, reading
from torchkeel.state._errors import StateError
from torchkeel.state._schema.loader import MARKER, is_grain_state
from torchkeel.state._values import same

METADATA = ".metadata"
KeyPath = tuple[Any, ...]
_BESIDE = ("world_size", "num_ranks", "num_workers")


@dataclass(frozen=True, slots=True)
class Distributed:
    """`tree` nests the loaders' items as the job's state dict did."""

    path: Path
    tree: dict[Any, Any]
    metadata: Any
    names: dict[KeyPath, str]

    @property
    def holds_grain_state(self) -> bool:
        siblings: dict[KeyPath, dict[Any, None]] = {}
        for key in self.names:
            siblings.setdefault(key[:-1], {})[key[-1]] = None
        return any(map(is_grain_state, siblings.values()))

    def write(self, tree: dict[Any, Any], target: Path) -> list[Path]:
        """Write `.metadata` to `target`, and changed items to one more data file beside it."""
        from torch.distributed.checkpoint import metadata as dcp

        old, new = dict(_leaves(self.tree)), dict(_leaves(tree))
        gone = {self.names[key] for key in old if key not in new or not same(old[key], new[key])}
        entries = {k: v for k, v in self.metadata.state_dict_metadata.items() if k not in gone}
        located = {k: v for k, v in self.metadata.storage_data.items() if k.fqn not in gone}
        paths = {k: v for k, v in (self.metadata.planner_data or {}).items() if k not in gone}
        names = (f"__loader_{number}.distcp" for number in itertools.count())
        data = next(name for name in names if not self.path.with_name(name).exists())
        with target.with_name(data).open("xb") as file:
            for key, value in new.items():
                if (name := ".".join(map(str, key))) in entries:
                    continue
                buffer = io.BytesIO()
                torch.save(value, buffer)
                index = dcp.MetadataIndex(name)
                entries[name], paths[name] = dcp.BytesStorageMetadata(), key
                if isinstance(value, torch.Tensor):
                    origin = torch.Size([0] * value.dim())
                    index = dcp.MetadataIndex(name, origin, 0)
                    entries[name] = dcp.TensorStorageMetadata(
                        dcp.TensorProperties.create_from_tensor(value),
                        value.size(),
                        [dcp.ChunkStorageMetadata(origin, value.size())],
                    )
                located[index] = _upstream.storage_location(data, file.tell(), buffer.tell())
                file.write(buffer.getbuffer())
        metadata = dataclasses.replace(
            self.metadata, state_dict_metadata=entries, storage_data=located, planner_data=paths
        )
        target.write_bytes(pickle.dumps(metadata))
        return [target, target.with_name(data)]


def _leaves(tree: dict[Any, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def read_distributed(path: Path, trust: bool) -> Distributed:
    with reading(path), contextlib.ExitStack() as stack:
        metadata = _pickles.loads(path.read_bytes(), trust)
        located = {index.fqn: (index, info) for index, info in metadata.storage_data.items()}
        _check_files(path, metadata)
        mapped = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        keys = {name: tuple(mapped.get(name) or name.split(".")) for name in located}
        files: dict[str, IO[bytes]] = {}

        def raw(name: str) -> bytes:
            info = located[name][1]
            if getattr(info, "transform_descriptors", None):
                raise StateError("its items are compressed", "save without extensions", str(path))
            if info.relative_path not in files:
                stack.close()  # A job may have written thousands of files.
                files.clear()
                files[info.relative_path] = stack.enter_context(
                    (path.parent / info.relative_path).open("rb")
                )
            files[info.relative_path].seek(info.offset)
            return files[info.relative_path].read(min(info.length, MAX_PICKLE_BYTES))

        # A loader that went into dcp.save as it is was taken apart into one item per field.
        flat = {
            key[: -3 if "_snapshot" in key else -1] for key in keys.values() if key[-1] == MARKER
        }
        wanted = {n for n, key in keys.items() if any(key[: len(root)] == root for root in flat)}
        opaque = (n for n in keys if located[n][0].offset is None and n not in wanted)
        whole = {name for name in opaque if MARKER.encode() in raw(name)}
        beside = {(*keys[name][:-1], fact) for name in whole for fact in _BESIDE}
        tree: dict[Any, Any] = {}
        for name, key in keys.items():
            if name in wanted or name in whole or key in beside:
                node = tree
                for part in key[:-1]:
                    node = node.setdefault(part, {})
                with reading(f"{path.parent}[{name}]"):
                    node[key[-1]] = _pickles.torch_load(io.BytesIO(raw(name)), trust)
        return Distributed(path, tree, metadata, {key: name for name, key in keys.items()})


def _check_files(path: Path, metadata: Any) -> None:
    needed: dict[str, int] = {}
    for info in metadata.storage_data.values():
        if info.offset < 0 or info.length < 0:
            raise ValueError("an item has a negative offset or length")
        needed[info.relative_path] = max(
            needed.get(info.relative_path, 0), info.offset + info.length
        )
    for name, size in needed.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StateError(
                f"it points to {name!r}, outside its folder", "use another checkpoint", str(path)
            )
        file = path.parent / name
        if not file.is_file() or file.stat().st_size < size:
            raise StateError(
                f"the file is missing, or truncated to less than {size} bytes",
                "copy the whole checkpoint again, or use another one",
                str(file),
            )
