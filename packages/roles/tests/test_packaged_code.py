"""A packaged job runs the code as it was, and its folder is as private as the project."""

import errno
import os
import shutil
import struct
import sys
import tempfile
import venv
from pathlib import Path

import pytest
from torchx.specs import AppState

from packages.roles.tests.helper import ddp, request, single, write_tree
from torchkeel.roles import OverrideError, apply, package, run, snapshot, wait
from torchkeel.roles._snapshots import checkout

IMPORT_HOOK = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "lib":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


@pytest.fixture
def code(tmp_path):
    main = f"import lib.age, sys; open({str(tmp_path / 'out')!r}, 'w').write(lib.age.AGE + sys.own)"
    files = {"go.py": main, "src/lib/__init__.py": "", "src/lib/age.py": "AGE = 'old'"}
    return write_tree(tmp_path / "code", files | {"conf/a.yaml": "", "runs/log.txt": ""})


def python_with_editable(tmp_path, code, kind):
    venv.create(tmp_path / "env", symlinks=True)
    site = next((tmp_path / "env").glob("lib/python*/site-packages"))
    hook = IMPORT_HOOK.format(str(code / "src/lib/__init__.py"))
    write_tree(
        site, {"lib.pth": f"{code}/src" if kind == "path" else "import hook", "hook.py": hook}
    )
    write_tree(tmp_path, {"own/sitecustomize.py": "import sys; sys.own = '!'"})
    return single(str(tmp_path / "env/bin/python"), "go.py", env={"PYTHONPATH": f"{tmp_path}/own"})


def job_folder(app, *layers):
    return Path(request(apply(app, *layers), "local_cwd").role_params["main"][0].cwd)


@pytest.mark.parametrize("kind", ["path", "hook"])
@pytest.mark.parametrize("packaged", ["project", "job folder", "other checkout"])
def test_the_jobs_own_editable_install_leads_to_the_packaged_code(tmp_path, code, kind, packaged):
    app, layer = python_with_editable(tmp_path, code, kind), snapshot(code)
    if packaged == "job folder":
        layer = package(job_folder(app, layer))
    elif packaged == "other checkout":
        layer = package(shutil.copytree(code, tmp_path / "other"))
    (code / "src/lib/age.py").write_text("AGE = 'edited'")
    assert wait(run(app, layer), timeout=120).state == AppState.SUCCEEDED
    assert (tmp_path / "out").read_text() == "old!"


@pytest.mark.parametrize(
    "words",
    [
        ["env", "PYTHONPATH={own}", "{python}", "go.py"],
        ["env", "PYTHONPATH=a b:{own}", "sh", "-c", "{python} go.py"],
        ["bash", "-c", 'A=1 PYTHONPATH="{own}" {python} go.py'],
        ["bash", "-c", "export 'PYTHONPATH={own}'; {python} go.py"],
    ],
)
def test_a_command_that_sets_pythonpath_still_imports_the_packaged_code(
    tmp_path, code, words, monkeypatch
):
    monkeypatch.setenv("TORCHKEEL_ROLES_JOBS", str(tmp_path / "my jobs"))
    python = python_with_editable(tmp_path, code, "path").roles[0].entrypoint
    app = single(*(word.format(own=tmp_path / "own", python=python) for word in words))
    layer = snapshot(code)
    (code / "src/lib/age.py").write_text("AGE = 'edited'")
    assert wait(run(app, layer), timeout=120).state == AppState.SUCCEEDED
    assert (tmp_path / "out").read_text() == "old!"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export PYTHONPATH=$PWD", r"bin/b.sh replaces PYTHONPATH.*\$PWD:\$PYTHONPATH"),
        ("cat <<E\nit's\nE\nPYTHONPATH=. python go.py", "replaces PYTHONPATH"),
        ("unset A PYTHONPATH", "unsets PYTHONPATH"),
        ("env -i python go.py", "unsets PYTHONPATH"),
        ("python -E go.py", "ignore PYTHONPATH"),
        ("cd {}", "which is live.*write \\. there"),
        ("python go.py --config={}/conf/a.yaml", "write conf/a.yaml there"),
        ('export PYTHONPATH="{}/src:$PYTHONPATH"; sh a.sh', None),
        ("env python -i go.py --out={}/runs PYTHONPATH=a # unset PYTHONPATH", None),
    ],
)
def test_a_shell_script_that_leads_back_to_live_code_is_refused(code, line, message):
    write_tree(code, {"a.sh": '. "$(dirname $0)/c.sh"', "c.sh": "bash bin/b.sh"})
    app = apply(single("sh", "a.sh"), package(write_tree(code, {"bin/b.sh": line.format(code)})))
    if message is None:
        assert request(app, "slurm")
        return
    with pytest.raises(OverrideError, match=message):
        request(app, "slurm")


def test_an_argument_that_only_looks_like_pythonpath_is_left_alone(code):
    app = apply(single("python", "go.py", "PYTHONPATH=a"), package(code))
    assert request(app, "local_cwd").role_params["main"][0].args[2] == "PYTHONPATH=a"


def test_the_users_own_script_outside_the_package_runs_only_if_it_is_linked(code, tmp_path):
    script = write_tree(tmp_path, {"other.py": ""}) / "other.py"
    with pytest.raises(OverrideError, match=r"other\.py is not in the package.*--link"):
        job_folder(single("python", str(script)), package(code))
    (code / "other.py").symlink_to(script)
    assert job_folder(single("python", str(script)), package(code, link=["other.py"]))


def test_another_projects_module_of_the_same_name_is_left_alone(tmp_path):
    code = write_tree(
        tmp_path / "code", {"utils.py": "raise SystemExit(1)", "bin/go.py": "import utils"}
    )
    other = write_tree(tmp_path / "other", {"utils.py": ""})
    app = single(sys.executable, "bin/go.py", env={"PYTHONPATH": str(other)})
    assert wait(run(app, package(code)), timeout=120).state == AppState.SUCCEEDED


def test_a_live_module_that_was_not_shipped_is_not_imported(tmp_path, code):
    app = python_with_editable(tmp_path, write_tree(code, {".gitignore": "src/"}), "path")
    assert wait(run(app, package(code)), timeout=120).state == AppState.FAILED
    (log,) = Path.home().rglob("stderr.log")
    assert "lib is not in the job's package" in log.read_text()


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        ("{}/conf/a.yaml", True),
        ("--config={}/conf/a.yaml", True),
        ("--config-dir={}/conf/", True),
        ("cd {0} && cat '{0}/runs/log.txt'", True),
        ("file://{0}/conf/a.yaml,{0}/go.py", True),
        ("--out={}/runs", False),
        ("{}/runs/new.txt", False),
        ("s3://bucket{}/go.py", False),
    ],
)
def test_an_absolute_path_leads_to_the_copy_unless_it_may_be_for_output(code, text, moves):
    app = apply(single("true", text.format(code), env={"A": text.format(code)}), package(code))
    (replica,) = request(app, "local_cwd").role_params["main"]
    assert replica.args[1] == replica.env["A"] == text.format(replica.cwd if moves else code)


@pytest.mark.parametrize(
    ("app", "message"),
    [
        (ddp(script="og.py"), "og.py is not in the package.*did you mean 'go.py'"),
        (ddp(m="lib.ag"), "did you mean 'src/lib/age.py'"),
        (ddp(m="tmp.x"), "add '!/tmp' to .torchxignore"),
        (single("python", "-u", "-W", "ignore", "tmp/x.py"), "add '!/tmp' to .torchxignore"),
        (single("sh", "-c", "cd src && A=1 python3 go.py"), "src/go.py is not in"),
        (single("bash", "../go.sh"), "package a folder that holds it"),
        (single(".venv/bin/python", "go.py"), ".venv/bin/python is not in"),
        (single("python", "-I", "go.py"), "ignore PYTHONPATH"),
        (single("python", "-m", "pytest"), None),
        (single("python", "/opt/x.py"), None),
        (single("python", "${img_root}/go.py"), None),
        (single("sh", "-c", "git clone x && python x/y.py"), None),
    ],
)
def test_a_script_must_be_in_the_package(code, app, message):
    app = apply(app, package(write_tree(code, {".gitignore": "tmp/", "tmp/x.py": ""})))
    if message is None:
        assert request(app, "slurm")
        return
    with pytest.raises(OverrideError, match=message):
        request(app, "slurm")


def test_a_job_folder_admits_nobody_whom_the_project_keeps_out():
    def modes():
        folder = job_folder(single("true"), package(code))
        return [(folder / name).stat().st_mode & 0o777 for name in (".", "keys")]

    before = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as name:
            code = write_tree(Path(name, "code"), {"keys/a": "", "b": ""})
            (code / "keys").chmod(0o700)
            assert modes() == [0o700, 0o700]
            Path(name).chmod(0o755)
            assert modes() == [0o755, 0o700]
            (code / "b").chmod(0o640)
            assert modes() == [0o755, 0o700]
            if os.geteuid() == 0:
                os.chown(code / "b", -1, 4321)
                assert modes() == [0o700, 0o700]
    finally:
        os.umask(before)


def test_a_full_disk_under_the_job_folder_is_not_blamed_on_the_store(code, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("TORCHKEEL_ROLES_JOBS", str(tmp_path / "jobs"))
    for name in ("_copy", "_link"):
        monkeypatch.setattr(checkout, name, full)
    with pytest.raises(OverrideError, match=f"^{tmp_path}/jobs/.*no space left"):
        run(single(sys.executable, "go.py"), package(code))
    assert not any((tmp_path / "jobs").iterdir())


@pytest.mark.parametrize("same_disk", [True, False])
def test_a_user_gets_hard_links_or_else_copies(tmp_path, monkeypatch, same_disk):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "another disk")

    taken = snapshot(write_tree(tmp_path / "code", {"a/b.py": "1"}))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    if not same_disk:
        monkeypatch.setattr(os, "link", across_disks)
        monkeypatch.setattr(os, "copy_file_range", across_disks, raising=False)
    checkout.check_out(taken, tmp_path / "job")
    copy = tmp_path / "job/a/b.py"
    assert (copy.read_text(), copy.samefile(taken.path / "a/b.py")) == ("1", same_disk)


def test_a_project_with_an_access_control_list_gets_a_private_job_folder():
    # The owning group may not read, but user 12345 may, so the mode shows r-x for the group.
    entries = [(1, 7, -1), (2, 5, 12345), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        code = write_tree(top / "code", {"keys/a.py": "1"})
        top.chmod(0o755)
        checkout.check_out(snapshot(code), top / "before")
        try:
            os.setxattr(code / "keys", "system.posix_acl_access", acl)
        except OSError:
            pytest.skip("this file system has no access control lists")
        checkout.check_out(snapshot(code), top / "after")
        assert [(top / job).stat().st_mode & 0o050 for job in ("before", "after")] == [0o050, 0]
