import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from packages.roles.tests.helper import DDP, KUBERNETES, command, write_tree
from torchkeel.roles import snapshot


@pytest.mark.parametrize(("status", "code", "state"), [(0, 0, "SUCCEEDED"), (3, 1, "FAILED")])
def test_run_streams_logs_and_exits_with_the_jobs_result(tmp_path, status, code, state):
    write_tree(
        tmp_path, {"go.sh": 'echo "saw $A $B $1"; exit $2', "o.yml": "sh.env: {A: no, B: 1}"}
    )
    options = ["-f", tmp_path / "o.yml", "--set", "sh.env.B=0,1", "--set", f"*.args+={status}"]
    options += ["-s", "local_cwd", "--wait", "--json", "--package", tmp_path]
    result = command("run", *options, "utils.sh", "--", "sh", "go.sh", "--set", code=code)
    assert "sh/0 saw no 0,1 --set\n" in result.stderr
    report = json.loads(result.stdout)
    assert report["state"] == state
    assert Path(report["working_directory"], "go.sh").exists()


def test_torchxconfig_gives_the_scheduler_its_options_and_the_component():
    Path(".torchxconfig").write_text(
        f"[cli:run]\nscheduler=slurm\ncomponent={DDP}\n[slurm]\npartition=big\ntime=5\n"
        f"[component:{DDP}]\nj=2x3\n"
    )
    args = ["run", "--dryrun", "-cfg", "time=7", "--set", "t.slurm.qos=high"]
    for rest in (["--script", "t.py"], ["--", "--script", "t.py"]):
        out = command(*args, *rest).stdout
        assert "--nnodes 2 --nproc_per_node 3" in out
        assert all(flag in out for flag in ("--partition=big", "--time=7", "--qos=high"))


def test_a_misspelt_option_in_torchxconfig_is_refused():
    Path(".torchxconfig").write_text("[slurm]\npartiton=big\n")
    error = command("run", "-s", "slurm", "--dryrun", "utils.echo", code=2).stderr
    assert ".torchxconfig: slurm has no option 'partiton'" in error


def test_a_components_own_flags_are_not_taken_for_ours():
    Path(".torchxconfig").write_text(f"[cli:run]\ncomponent={DDP}\n")
    out = command("diff", "--json", "--set", "*.args+=y", "-m", "pkg.fast", "-j", "1x1", "--", "-f")
    assert json.loads(out.stdout)["changes"][0]["new"] == ["-f", "y"]


def test_a_dry_run_builds_no_image_and_makes_no_folder(tmp_path):
    write_tree(tmp_path, {"code/t.py": ""})
    cfg = ",".join(f"{key}={value}" for key, value in KUBERNETES.items())
    rest = ["--dryrun", "--package", tmp_path / "code", "--set", "*.pod.labels.team=ml"]
    rest += [DDP, "--script", "t.py"]
    out = command("run", "--json", "-s", "kubernetes", "-cfg", cfg, *rest).stdout
    assert "team: ml" in json.loads(out)["request"]
    out = command("run", "-s", "slurm", "-cfg", f"job_dir={tmp_path}/job", *rest).stdout
    assert f"{tmp_path}/job" in out
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize("scheduler", ["local_cwd", "slurm", "kubernetes"])
def test_a_dry_run_hides_secrets(scheduler):
    options = KUBERNETES if scheduler == "kubernetes" else {}
    cfg = ",".join(f"{key}={value}" for key, value in options.items())
    sets = ["env.HF_TOKEN=s3cr3t", "env.A=shown", "args+=--password=s3cr3t"]
    sets += ["env.URL=https://h/a?sv=1&sig=s3cr3t", "slurm.export=ALL,DB_PW=s3cr3t"]
    sets += ["image=docker://me:s3cr3t@h/i", "slurm.setup=login --token s3cr3t"]
    sets += ["pod.annotations.api-key=s3cr3t", "pod.containers.0.args=[--token, s3cr3t]"]
    sets += ["pod.containers.0.env+={name: API_KEY, value: s3cr3t}"]
    args = ["run", "--dryrun", f"-s={scheduler}", "-cfg", cfg, *(f"--set=t.{s}" for s in sets)]
    out = command(*args, DDP, "--script", "t.py").stdout
    assert "s3cr3t" not in out
    assert all(word in out.partition("REQUEST")[2] for word in ("shown", "--password=<hidden>"))


def test_a_component_in_a_file_may_defer_values():
    Path("comp.py").write_text('''
from torchx import specs
from torchkeel.roles import defer

def job() -> specs.AppDef:
    """A job."""
    role = specs.Role("a", "", entrypoint="echo")
    return specs.AppDef("job", [defer(role, {"args": lambda: ["late"]})])
''')
    err = command("run", "-s", "local_cwd", "comp.py:job").stderr
    assert "a.args: done" in err
    assert "a/0 late" in err


def test_run_takes_the_nightlys_json_on_stdin():
    given = {"component_name": "utils.echo", "scheduler": "local_cwd", "scheduler_args": {}}
    given["component_args"] = {"msg": "piped"}
    assert "echo/0 piped" in command("run", "--stdin", input=json.dumps(given)).stderr


def test_diff_prints_users_text_as_text():
    sets = ["--set", "*.env.A=[red]\x1b[2J", "--set", "*.env.HF_TOKEN=s3cr3t"]
    assert command("diff", *sets, "utils.echo").stdout.split() == [
        *("role", "field", "old", "new", "source"),
        *("echo", "env.A", "-", "[red]\\x1b[2J", "--set", "1"),
        *("echo", "env.HF_TOKEN", "-", "<hidden>", "--set", "2"),
    ]


def test_gc_reports_what_it_removed(tmp_path):
    taken = snapshot(write_tree(tmp_path, {"a": "1234"}))
    assert "still above 0" in command("gc", "--max-size", "0").stderr
    report = json.loads(command("gc", "--max-size", "1B", "--keep", "0s", "--json").stdout)
    assert report == {
        "store": os.environ["TORCHKEEL_ROLES_STORE"],
        "dryrun": False,
        "removed": [taken.digest],
        "kept": [],
        "freed_bytes": 4,
        "size_bytes": 0,
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run -s local_cwd --set echo.imag=x utils.echo", "--set 1: echo.imag: no field"),
        ("run -s local_cwd -f none.yaml utils.echo", "none.yaml: cannot be read"),
        ("run -s local_cwd utils.ecko", "did you mean 'utils.echo'"),
        ("run -s local_cwd none.py:job", "none.py"),
        (f"run -s local_cwd {DDP}", "exactly one of --script"),
        ("run -s local_cwd utils.echo --msg a --msg b", "given twice"),
        ("run -s local_cwd", "expected a component"),
        ("run -s local_cwd --dryrum utils.echo", "found '--dryrum'"),
        ("run -s slurn utils.echo", "did you mean 'slurm'"),
        ("run -s local_cwd -cfg oops utils.echo", "-cfg"),
        ("run -s local_cwd --timeout -1 utils.echo", "expected seconds"),
        ("run --package . --workspace . utils.echo", "keep one"),
        ("run -s slurm -cfg partiton=a utils.echo", "did you mean 'partition'"),
        ("run -s local_cwd -cfg prepend_cwd=yes utils.echo", "expected true or false"),
        ("run -s local_cwd --link data utils.echo", "add --package"),
        ("rerun 12", "no job '12'"),
        ("gc --max-size lots", "such as 500MB"),
    ],
)
def test_bad_input_exits_2_with_a_line(args, message):
    result = command(*args.split(), code=2)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert result.stdout == ""


def test_an_option_after_the_component_is_pointed_out():
    assert "go before it" in command("diff", "utils.echo", "--set", "*.image=a", code=2).stderr
    assert "--msg" in command("diff", "utils.echo", "--help").stdout


def test_the_installed_command_gives_its_version():
    argv = [sys.executable, "-m", "torchkeel.roles", "--version"]
    assert subprocess.check_output(argv, text=True).split()[1] == version("torchkeel-roles")
