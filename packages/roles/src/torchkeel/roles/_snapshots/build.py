"""Make a snapshot: hash what changed, link the rest, and publish by one rename."""

# A Path for each of 50,000 files costs more than the system calls do.
# ruff: noqa: PTH104, PTH108, PTH110, PTH112

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._snapshots.access import access_of
from torchkeel.roles._snapshots.contents import Contents, Origin, Snapshot, digest_of
from torchkeel.roles._snapshots.copying import (
    NO_LINK,
    copy_and_hash,
    in_parallel,
    make_skeleton,
    prune,
)
from torchkeel.roles._snapshots.index import (
    Index,
    Inspection,
    name_by_content,
    signature,
)
from torchkeel.roles._snapshots.repository import commit_of
from torchkeel.roles._snapshots.scan import Scan
from torchkeel.roles._snapshots.store import (
    IMPORT_HOOK,
    Store,
    check_running,
    opened,
    store_path,
    user_path,
)

LARGE_FILE = 100_000_000


def snapshot(
    directory: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    link: Iterable[str | os.PathLike[str]] = (),
) -> Snapshot:
    """Copy the directory's code into the store, reading only what changed since the last time.

    Uncommitted edits are shipped. `.gitignore` and `.torchxignore` apply, and `.git`, virtual
    environments and `.env` files are left out. An earlier snapshot with the same contents is
    checked and reused, or made anew if something wrote to it.

    Args:
        directory: The folder to copy.
        store: By default `$TORCHKEEL_ROLES_STORE`, or else a folder in the user's data directory.
        link: Folders or files within the directory, such as `data`, to link to instead of copying,
            whether they are ignored or not. The job sees them as they are when it runs.

    Examples:
        >>> from pathlib import Path
        >>> Path("code").mkdir()
        >>> _ = Path("code/train.py").write_text("print('v1')")
        >>> first = roles.snapshot("code", store="store")
        >>> _ = Path("code/train.py").write_text("print('v2')")
        >>> (first.path / "train.py").read_text()
        "print('v1')"
    """
    return take_snapshot(user_path("directory", directory), store_path(store), link_paths(link))


def link_paths(link: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    paths = link if isinstance(link, Iterable) and not isinstance(link, str) else [link]
    return tuple(str(user_path("link", path)) for path in paths)


def _inside(source: Path, path: str) -> str:
    full = Path(os.path.normpath(source / path))
    if Path(path).is_absolute():
        full = Path(os.path.realpath(full.parent), full.name)
    if source not in full.parents:
        raise OverrideError(f"link: expected a path inside {source}, found {path}")
    return str(full.relative_to(source))


def reopen(root: Path, digest: str, origin: Origin) -> Snapshot | None:
    """The stored snapshot of this digest, or None if it is gone or something wrote to it."""
    tree = root / "trees" / digest
    if not tree.is_dir():
        return None
    files, links = {}, {}
    with opened(root) as store:
        for folder, folders, names in os.walk(tree):
            for path in (Path(folder, name) for name in (*folders, *names)):
                if path.is_symlink():
                    links[str(path.relative_to(tree))] = str(path.readlink())
                elif path.is_file():
                    files[str(path.relative_to(tree))] = name_by_content(str(path))
        if digest_of(files, links) != digest:
            return None
        store.mark_used(digest)
    return Snapshot(tree, digest, Contents(origin, files, links))


def take_snapshot(
    directory: Path, root: Path, link: Iterable[str], stop: threading.Event | None = None
) -> Snapshot:
    source = Path(os.path.realpath(directory))
    if not os.path.isdir(source):
        found = "a file" if os.path.exists(source) else "nothing"
        raise OverrideError(f"{directory}: expected a directory to snapshot, found {found}")
    if source == root or source.parent == root:
        raise OverrideError(f"{directory}: is the store itself; choose another store")
    linked = tuple(sorted({_inside(source, path) for path in link}))
    with opened(root, stop) as store:
        return _Build(source, store, linked, stop).run()


class _Build:
    def __init__(
        self, source: Path, store: Store, linked: tuple[str, ...], stop: threading.Event | None
    ) -> None:
        self._source, self._store, self._stop = source, store, stop
        self._index = Index.load(store, source)
        self._inspection = Inspection(self._index)
        self._scan = Scan(source, self._index.verdicts, linked)
        self._names: dict[str, str] = {}
        self._stage = f"{store.root}/work/tree"
        self._objects = f"{store.root}/objects"
        self._publishing = threading.Lock()

    def run(self) -> Snapshot:
        started = min(time.time_ns(), self._store.now())
        self._scan.run()
        files = self._scan.files
        if not files:
            log.warning("%s: the snapshot holds no file", printable(str(self._source)))
        signatures = {path: signature(info) for path, info in files.items()}
        known = self._index.sources
        self._names = {path: known[key] for path, key in signatures.items() if key in known}
        unknown = [path for path in files if path not in self._names]
        for path in unknown:
            if files[path].st_size >= LARGE_FILE:
                log.warning(
                    "%s: shipping a large file (%d MB); use --link, or list it in .torchxignore",
                    printable(str(self._source / path)),
                    files[path].st_size // 10**6,
                )
        if self._index.sealed:  # likely only touched, which needs no new tree
            for path in unknown:
                check_running(self._stop)
                with contextlib.suppress(FileNotFoundError):
                    self._names[path] = name_by_content(f"{self._source}/{path}")
        origin = self._origin()
        result = self._result(origin)
        reused = len(self._names) == len(files) and self._is_whole(result)
        if not reused:
            self._fill_stage()
            result = self._result(origin)
            self._publish(result)
        self._store.mark_used(result.digest)
        sources = known
        if unknown or not reused or len(known) != len(files):
            sources = {
                signatures[path]: name
                for path, name in self._names.items()
                if _has_settled(files[path], started)
            }
        changed = sources != known or self._scan.verdicts != self._index.verdicts
        if changed or not reused or self._inspection.had_to_read:
            sealed = self._store.next_tick()
            index = Index(self._scan.verdicts, sources, self._inspection.intact, sealed)
            index.save(self._store, self._source)
        return result

    def _origin(self) -> Origin:
        source, scan = self._source, self._scan
        listed = source / IMPORT_HOOK / "sources"
        earlier = os.fsdecode(listed.read_bytes()).split("\0") if listed.is_file() else []
        access = access_of(source, scan.folders, scan.files.values())
        commit = None if earlier else commit_of(source)
        return Origin((source, *map(Path, earlier)), access, commit)

    def _result(self, origin: Origin) -> Snapshot:
        digest = digest_of(self._names, self._scan.links)
        contents = Contents(origin, self._names, self._scan.links)
        return Snapshot(self._store.root / "trees" / digest, digest, contents)

    def _is_whole(self, result: Snapshot) -> bool:
        return self._inspection.tree(result.path, self._names, self._scan.links)

    def _fill_stage(self) -> None:
        make_skeleton(self._stage, self._scan.files, self._scan.links, {})
        missing = [path for path in self._scan.files if not self._link(path, self._names.get(path))]
        in_parallel(self._copy, missing)

    def _link(self, path: str, name: str | None) -> bool:
        stored = f"{self._objects}/{name}"
        if name is None or not self._inspection.file(stored, name):
            return False
        try:
            os.link(stored, f"{self._stage}/{path}")
        except OSError as error:
            if error.errno not in NO_LINK:
                raise
            return False
        return True

    def _copy(self, path: str) -> None:
        staged = f"{self._stage}/{path}"
        for _ in range(3):
            try:
                copied = copy_and_hash(f"{self._source}/{path}", staged, self._stop)
            except FileNotFoundError:
                if os.path.lexists(f"{self._source}/{path}"):
                    raise
                self._names.pop(path, None)
                prune(staged, self._stage)
                return
            if copied:
                break
        else:
            raise OverrideError(
                f"{self._source / path}: keeps changing while it is copied; "
                "wait for its writer, or list it in .torchxignore"
            )
        name, info = copied
        self._names[path] = name
        try:
            os.link(staged, f"{self._objects}/{name}")
        except FileExistsError:
            with self._publishing:
                self._share(path, name, info)
        except OSError as error:
            if error.errno not in NO_LINK:
                raise
        else:
            self._inspection.intact[name] = [info.st_ino, info.st_size]

    def _share(self, path: str, name: str, info: os.stat_result) -> None:
        """The content is stored already: use that, unless it is damaged or has too many links."""
        staged, spare = f"{self._stage}/{path}", f"{self._store.root}/work/spare"
        os.rename(staged, spare)
        if self._link(path, name):
            os.unlink(spare)
        else:
            os.link(spare, staged)
            os.rename(spare, f"{self._objects}/{name}")
            self._inspection.intact[name] = [info.st_ino, info.st_size]

    def _publish(self, result: Snapshot) -> None:
        check_running(self._stop)
        if os.path.lexists(result.path):
            if self._is_whole(result):
                return
            # Set aside, not deleted: a job may be running in it, or have left its output there.
            aside = result.path.with_name(f"damaged-{uuid.uuid4().hex}")
            result.path.rename(aside)
            self._store.mark_used(aside.name)
            log.warning("a stored snapshot was changed; made it anew, and moved it to %s", aside)
        os.rename(self._stage, result.path)


def _has_settled(info: os.stat_result, started: int) -> bool:
    """git's rule: a file as new as the scan could change again within the same timestamp."""
    whole_seconds = info.st_ctime_ns % 10**9 == 0
    return info.st_ctime_ns < started - (2 * 10**9 if whole_seconds else 2 * 10**7)
