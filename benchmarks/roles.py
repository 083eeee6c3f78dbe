"""`snapshot` beside TorchX's directory workspace, which copies everything each time.

The tree has 5,000 files and 200 MB of seeded random bytes in 250 folders, and 125 ignore rules of
the kind that a Python project has, which both sides read from `.torchxignore`. "First" starts from
an empty store; the page cache is warm throughout. Both sides must ship the same files. "With its
job folder" adds the working directory that a submission makes: hard links, or copies for root. The
scaling rows divide the time per file at 50,000 small files by that at 5,000, so linear is 1. They
use a file system in memory where there is one, as deleting so many files can take a disk minutes.
"""

import asyncio
import functools
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchx import specs
from torchx.workspace.dir_workspace import DirWorkspaceMixin

from benchmarks.measure import Figure, in_turns
from torchkeel.roles import apply, snapshot
from torchkeel.roles._snapshots.checkout import check_out

OURS, PEER = "torchkeel", "TorchX"
RULES = """
__pycache__/ *.py[cod] *$py.class *.so *.dylib *.dll *.o *.a .Python build/ develop-eggs/ dist/
downloads/ eggs/ .eggs/ lib/ lib64/ parts/ sdist/ var/ wheels/ share/python-wheels/ *.egg-info/
.installed.cfg *.egg MANIFEST *.manifest *.spec pip-log.txt pip-delete-this-directory.txt htmlcov/
.tox/ .nox/ .coverage .coverage.* .cache nosetests.xml coverage.xml *.cover *.py,cover .hypothesis/
.pytest_cache/ cover/ *.mo *.pot *.log local_settings.py db.sqlite3 db.sqlite3-journal instance/
.webassets-cache .scrapy docs/_build/ docs/generated/ .pybuilder/ target/ .ipynb_checkpoints
profile_default/ ipython_config.py .python-version .pdm.toml .pdm-build/ __pypackages__/
celerybeat-schedule celerybeat.pid *.sage.py .env .venv env/ venv/ ENV/ env.bak/ venv.bak/
.spyderproject .spyproject .ropeproject /site .mypy_cache/ .dmypy.json dmypy.json .pyre/ .pytype/
.ruff_cache/ cython_debug/ .idea/ .vscode/ *.swp *.swo *~ .DS_Store Thumbs.db node_modules/ data/
datasets/ outputs/ multirun/ runs/ logs/ wandb/ mlruns/ lightning_logs/ checkpoints/ **/*.pt *.pth
*.ckpt *.safetensors *.onnx *.npy *.npz *.h5 *.pkl *.parquet *.arrow *.tar *.tar.gz *.zip *.prof
*.nsys-rep events.out.tfevents.* core.[0-9]* nohup.out *.tmp *.bak *.orig tmp/
""".split()  # noqa: SIM905


def make_tree(root: Path, files: int, total_bytes: int) -> Path:
    rng = random.Random(0)
    weights = [rng.lognormvariate(0, 1.2) for _ in range(files)]
    scale = total_bytes / sum(weights)
    for number, weight in enumerate(weights):
        path = root / f"src/pkg{number // 500}/mod{number // 20}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.randbytes(int(weight * scale) + 8))
    (root / "debug.log").write_text("left out by both")
    (root / ".torchxignore").write_text("\n".join(RULES))
    return root


def listing(root: Path) -> dict[str, int]:
    return {str(p.relative_to(root)): p.stat().st_size for p in root.rglob("*") if p.is_file()}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def edit(tree: Path) -> None:
    (tree / "src/pkg0/mod0/file0.py").write_bytes(os.urandom(100))


def beside_torchx(scratch: Path) -> Iterator[Figure]:
    tree = make_tree(scratch / "tree", 5000, 200_000_000)
    store = scratch / "store"

    def copy(target: Path) -> None:
        role = specs.Role("trainer", "")
        DirWorkspaceMixin().build_workspace_and_update_role(
            role, str(tree), {"job_dir": str(target)}
        )

    copy(reference := scratch / "reference")
    if listing(snapshot(tree, store=store).path) != listing(reference):
        raise AssertionError("the two sides shipped different files")
    shutil.rmtree(reference)

    def edited() -> float:
        edit(tree)
        return seconds(lambda: snapshot(tree, store=store))

    def into_fresh(work: Callable[[Path], object]) -> float:
        elapsed = seconds(lambda: work(scratch / "out"))
        shutil.rmtree(scratch / "out")  # at once, before the kernel spends the disk's time on it
        return elapsed

    def with_job_folder() -> float:
        elapsed = into_fresh(lambda out: check_out(snapshot(tree, store=store), out))
        snapshot(tree, store=store)  # deleting hard links makes the store check its files again
        return elapsed

    samples = in_turns(
        {
            PEER: lambda: into_fresh(copy),
            "first": lambda: into_fresh(lambda out: snapshot(tree, store=out)),
            "unchanged": lambda: seconds(lambda: snapshot(tree, store=store)),
            "one edit": edited,
            "unchanged, with its job folder": with_job_folder,
        },
        rounds=3,
    )
    peer = samples.pop(PEER)
    for (name, ours), target in zip(samples.items(), (1, 10, 5, None), strict=True):
        work = f"5,000 files, 200 MB: {name}"
        yield Figure(work, "s", {OURS: ours, PEER: peer}, peer=PEER, target=target)


def scaling(scratch: Path) -> Iterator[Figure]:
    trees = {count: make_tree(scratch / f"{count}", count, count * 500) for count in (5000, 50_000)}
    for name in ("first", "unchanged", "one edit"):
        ratios = []
        for _ in range(1 if name == "first" else 3):
            per_file = []
            for count, tree in trees.items():
                if name == "one edit":
                    edit(tree)
                take = functools.partial(snapshot, tree, store=scratch / f"store{count}")
                per_file.append(seconds(take) / count)
            ratios.append(per_file[1] / per_file[0])
        yield Figure(f"time per file, 50,000 over 5,000: {name}", "x", {OURS: ratios}, target=1.5)


def lazy_values() -> Figure:
    def eight() -> float:
        app = specs.AppDef("job", [specs.Role("trainer", "image")])
        env = {f"F{n}": lambda: time.sleep(1) or "done" for n in range(4)}
        env |= {f"C{n}": asyncio.sleep(1, "done") for n in range(4)}
        return seconds(lambda: apply(app, {"trainer": {"env": env}}))

    return Figure("eight lazy values of 1 s each", "s", in_turns({OURS: eight}, 3), target=1.1)


def figures() -> Iterator[Figure]:
    memory = Path("/dev/shm")
    has_room = memory.is_dir() and shutil.disk_usage(memory).free > 10**9
    for part, place in ((beside_torchx, None), (scaling, memory if has_room else None)):
        scratch = Path(tempfile.mkdtemp(prefix="bench-roles-", dir=place))
        try:
            yield from part(scratch)
        finally:
            shutil.rmtree(scratch)
    yield lazy_values()
