"""What a snapshot ships, with git as the oracle."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packages.roles.tests.helper import read_tree, write_tree
from torchkeel.roles import OverrideError, snapshot

FILES = [
    "keep.py",
    "a/keep.py",
    "a/b.pt",
    "a/b/c.py",
    "a/data/x",
    "data/1",
    "b/a",
    "é",
    "# x ",
    "[a]",
]
ATOMS = ["a", "b", "data", "keep.py", "*", "**", "*.py", "?", "??", "[[:alpha:]]", "[!a]", "[a-c]*"]
ATOMS += ["\\# x\\ ", "\\[a]", "[]a[]*", "[", "*a*a", "[[:nope:]]", "[c-a]", "a ", "***", "k**y"]
PATTERN = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(st.sampled_from(ATOMS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/"]),
).map("".join)
RULES = st.lists(PATTERN, max_size=5).map("\n".join)


def git(root, *args):
    done = subprocess.run(["git", *args], cwd=root, check=True, capture_output=True, timeout=60)
    return os.fsdecode(done.stdout)


def by_git(root):
    return set(git(root, "ls-files", "-zco", "--exclude-standard").split("\0")) - {""}


def shipped(root):
    return set(read_tree(snapshot(root).path))


@settings(max_examples=settings().max_examples // 2)
@given(RULES, RULES)
@example("a/**\n!a/keep.py", "")
@example("*\n!*/\n!*.py", "")
@example("[[:alpha:]]", "")
@example("data/\n**/*.pt", "!data")
def test_gitignore_is_read_as_git_reads_it(top, inner):
    with tempfile.TemporaryDirectory() as folder:
        files = dict.fromkeys(FILES, "") | {".gitignore": top, "a/.gitignore": inner}
        root = write_tree(Path(folder), files)
        git(root, "init", "-q", "--template=")
        assert shipped(root) == by_git(root)


def test_a_folder_of_a_repository_follows_the_rules_above_it_and_ships_what_git_tracks(tmp_path):
    files = ["x.log", "x.tmp", "x.py", "lib/forced.py", "lib/other.py", "gen/y", "forced.log"]
    write_tree(tmp_path / "app", dict.fromkeys(files, ""))
    git(tmp_path, "init", "-q")
    write_tree(tmp_path, {".gitignore": "*.log\nlib/\n/app/gen", ".git/info/exclude": "*.tmp"})
    assert shipped(tmp_path / "app") == {"x.py"}
    git(tmp_path, "add", "-f", "app/lib/forced.py", "app/forced.log")
    assert shipped(tmp_path / "app") == by_git(tmp_path / "app")
    assert shipped(tmp_path / "app") == {"x.py", "lib/forced.py", "forced.log"}


def test_a_folder_that_its_repository_ignores_can_still_be_shipped(tmp_path):
    write_tree(tmp_path, {".gitignore": "*", "app/x.py": ""})
    git(tmp_path, "init", "-q")
    assert shipped(tmp_path / "app") == {"x.py"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_torchxignore_has_the_last_word_and_a_new_rule_counts_at_once(tmp_path, encoding):
    write_tree(tmp_path, {".gitignore": "*.so", "a.so": "", "docs/a": "", "x.py": ""})
    assert shipped(tmp_path) == {".gitignore", "docs/a", "x.py"}
    (tmp_path / ".torchxignore").write_bytes("docs/\r\n!*.so\r\n.*ignore".encode(encoding))
    assert shipped(tmp_path) == {"a.so", "x.py"}


def test_rules_that_git_could_not_read_are_refused(tmp_path):
    (tmp_path / ".gitignore").write_bytes("*.key".encode("utf-16"))
    with pytest.raises(OverrideError, match=r"\.gitignore: .*save the file as UTF-8"):
        shipped(tmp_path)


def test_the_users_global_excludes_count_as_they_do_for_git(tmp_path):
    write_tree(tmp_path, dict.fromkeys(["a.key", "b.key", "c.pem"], "") | {".gitignore": "!b.key"})
    git(tmp_path, "init", "-q")
    write_tree(Path.home(), {".config/git/ignore": "*.key", "other": "*.pem"})
    assert shipped(tmp_path) == by_git(tmp_path) == {".gitignore", "b.key", "c.pem"}
    git(tmp_path, "config", "--global", "core.excludesFile", "~/other")
    assert shipped(tmp_path) == by_git(tmp_path) == {".gitignore", "a.key", "b.key"}


def test_ignored_modules_inside_a_shipped_package_are_named_each_time(tmp_path, caplog):
    lost = ["lib/_C.so", "lib/data/loader.py", "lib/sub/_version.py"]
    others = ["lib/__init__.py", "lib/__pycache__/x.py", "lib/sub/data/x.csv", "data/x.py"]
    write_tree(tmp_path, dict.fromkeys(lost + others, "") | {".gitignore": "*.so\n_v*\ndata/"})
    for _ in range(2):
        caplog.clear()
        snapshot(tmp_path)
        assert "package: lib/_C.so, lib/data, lib/sub/_version.py; " in caplog.text


def test_secrets_environments_and_earlier_jobs_stay_out_unless_asked_for_by_name(tmp_path):
    out = [".git/config", "a/.env", ".env.local", "py/pyvenv.cfg", "py/lib/x", "c/conda-meta/h"]
    out += ["job1/torchx-sbatch.sh", "job1/x.py", "slurm-1-t-0.out", "__pycache__/x.pyc"]
    kept = {"x.py", ".env.example", "env/x.py"}
    write_tree(tmp_path, dict.fromkeys([*out, *kept], "") | {".torchxignore": "!*\n.torchxignore"})
    assert shipped(tmp_path) == kept
    (tmp_path / ".torchxignore").write_text("!a/.env\n.torchxignore")
    assert shipped(tmp_path) == kept | {"a/.env"}


def test_a_pattern_of_many_stars_ends(tmp_path):
    rules = "*a" * 40 + "b\n" + "**/a/" * 20 + "b"
    names = {"a" * 200, "a/" * 45 + "c"}
    assert shipped(write_tree(tmp_path, dict.fromkeys(names, "") | {".gitignore": rules})) > names


@pytest.mark.parametrize("outer", ["data/\n*.pt", "third/"])
def test_what_a_submodule_tracks_is_shipped_whatever_the_outer_rules(tmp_path, outer):
    write_tree(tmp_path, {".gitignore": outer, "third/data/x.py": "", "third/data/y.py": ""})
    inner = tmp_path / "third"
    git(tmp_path, "init", "-q")
    git(inner, "init", "-q")
    git(inner, "add", "data/x.py")
    git(inner, "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "x")
    git(tmp_path, "add", "-f", ".gitignore", "third")
    write_tree(inner, {"w.pt": ""})
    for _ in range(2):
        tracked = git(tmp_path, "ls-files", ".gitignore").split()
        tracked += [f"third/{name}" for name in git(inner, "ls-files").split()]
        assert shipped(tmp_path) == set(tracked)
        git(inner, "add", "data/y.py")


def test_a_failure_of_git_is_not_remembered(tmp_path, monkeypatch, caplog):
    write_tree(tmp_path, {".gitignore": "*", "x.py": ""})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", "-f", "x.py")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        assert shipped(tmp_path) == set()
    assert "could not ask git" in caplog.text
    assert shipped(tmp_path) == {"x.py"}


def test_the_global_excludes_apply_where_git_cannot_be_started(tmp_path, monkeypatch):
    write_tree(
        Path.home(), {".gitconfig": '[core]\n\texcludesFile = "~/my x" # a', "my x": "*.key"}
    )
    monkeypatch.setenv("PATH", "/nowhere")
    code = write_tree(tmp_path / "code", {"a.key": "", "a.py": ""})
    assert [path.name for path in snapshot(code).path.iterdir()] == ["a.py"]
