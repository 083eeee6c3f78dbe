"""What keeps the packages separately installable, and the conventions that they share."""

import contextlib
import gc
import importlib
import io
import json
import os
import pickle
import re
import signal
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import typer.main
from torchdata.stateful_dataloader import StatefulDataLoader

from integration_tests.harness import run_command
from packages.debuginfo.tests.helper import process, write_view

PACKAGES = sorted((Path(__file__).parents[1] / "packages").iterdir())
each_package = pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def facade(folder):
    return importlib.import_module(f"torchkeel.{folder.name}")


COMMANDS = [folder.name for folder in PACKAGES if "scripts" in project(folder)]
each_command = pytest.mark.parametrize("name", COMMANDS)


@each_package
def test_a_package_is_one_typed_portion_of_the_namespace(folder):
    assert [path.name for path in (folder / "src/torchkeel").iterdir()] == [folder.name]
    assert (folder / "src/torchkeel" / folder.name / "py.typed").exists()
    assert project(folder)["name"] == f"torchkeel-{folder.name}"


@each_package
def test_no_package_requires_a_sibling(folder):
    # The names are not on PyPI, so pip would fetch a stranger's package.
    extras = project(folder).get("optional-dependencies", {}).values()
    required = project(folder)["dependencies"] + [name for extra in extras for name in extra]
    assert [name for name in required if "torchkeel" in name.lower()] == []


@each_package
def test_the_metadata_and_the_readme_have_one_shape(folder):
    ours, first = project(folder), project(PACKAGES[0])
    for key in ("version", "readme", "requires-python", "classifiers", "license", "authors"):
        assert ours[key] == first[key]
    assert (folder / "LICENSE").read_text() == (folder.parents[1] / "LICENSE").read_text()
    readme = (folder / "README.md").read_text()
    assert readme.startswith(f"# {ours['name']}\n")
    assert f"pip install ./packages/{folder.name}" in readme
    assert f"docs/{folder.name}.md" in readme
    assert "PyPI" in readme


@each_package
def test_unit_tests_need_only_their_own_package(folder):
    source = "".join(path.read_text() for path in (folder / "tests").rglob("*.py"))
    ours = r"(?:(?:torchkeel|packages)(?:\.| import )|(?=integration_tests))(\w+)"
    assert set(re.findall(rf"^\s*(?:from|import) {ours}", source, re.M)) == {folder.name}


@each_package
def test_variables_and_loggers_are_named_after_their_package(folder):
    source = "".join(path.read_text() for path in (folder / "src").rglob("*.py"))
    assert set(re.findall(r"TORCHKEEL_([A-Z]+)", source)) <= {folder.name.upper()}
    assert set(re.findall(r"getLogger\((.*?)\)", source)) <= {f'"torchkeel.{folder.name}"'}


@each_package
def test_each_public_class_and_function_says_what_it_does(folder):
    public = {name: getattr(facade(folder), name) for name in facade(folder).__all__}
    ours = {n: v for n, v in public.items() if getattr(v, "__module__", "").startswith("torchkeel")}
    # A dataclass makes up a docstring from its signature.
    assert [n for n, v in ours.items() if (v.__doc__ or f"{n}(").startswith(f"{n}(")] == []


# Each package's error base, and a call that refuses the text that it is given.
REFUSALS = {
    "contract": ("ContractError", lambda it, text: it.contract(allow=[text])),
    "debuginfo": ("DebugInfoError", lambda it, text: it.Key(text, int)),
    "roles": ("OverrideError", lambda it, text: it.snapshot(text)),
    "rpc": ("RpcError", lambda it, text: it.testing.check_backend(text)),
    "state": ("StateError", lambda it, text: it.load(text, trust=True)),
}


@each_package
def test_one_base_catches_errors_that_survive_pickle_and_cannot_steer_a_terminal(folder):
    package, (base_name, refuse) = facade(folder), REFUSALS[folder.name]
    base = getattr(package, base_name)
    errors = [getattr(package, name) for name in package.__all__ if name.endswith("Error")]
    assert [error for error in errors if not issubclass(error, base)] == []
    with pytest.raises(base, match=re.escape(r"no\x1b[2j")) as caught:
        refuse(package, "no\x1b[2j")
    error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
    assert str(error).isprintable()
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@each_command
@pytest.mark.parametrize("as_module", [False, True])
def test_help_answers_without_importing_torch(name, as_module):
    script = Path(sys.executable).with_name(f"torchkeel-{name}")
    argv = [sys.executable, "-m", f"torchkeel.{name}"] if as_module else [script]
    done = run_command([*argv, "--help"], env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage" in done.stdout
    assert re.search(r"\| +typer$", done.stderr, re.M)
    assert not re.search(r"\| +torch$", done.stderr, re.M)


@each_command
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_an_error_and_no_finding(name):
    argv = ["sh", "-c", '"$@" >/dev/full', "sh", sys.executable, "-m", f"torchkeel.{name}"]
    done = run_command([*argv, "--version"], env={"PYTHONUNBUFFERED": ""}, check=False)
    assert (done.returncode, done.stderr) == (2, "error: [Errno 28] No space left on device\n")


# For each command, arguments that succeed in the fixture's folder, and some that lack only a path.
GOOD = {
    "debuginfo": ["status", "view.json"],
    "roles": ["diff", "--set", "*.env.A=\xe9", "utils.echo"],
    "rpc": ["backends"],
    "state": ["inspect", "\xe9.pt", "--trust"],
}
# `torchkeel-contract run` becomes the script, so stdout is the script's and `--json` takes a file.
each_printing_command = pytest.mark.parametrize("name", list(GOOD))
BEFORE_A_PATH = {
    "contract": ["run"],
    "debuginfo": ["status", "--watch"],
    "roles": ["run", "-s", "local_cwd", "--file"],
    "rpc": ["run"],
    "state": ["inspect", "--trust"],
}


@pytest.fixture
def command(name, tmp_path, monkeypatch):
    """Calls the command's entry point in this process, on a stdout that holds only ASCII."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TORCHX_CONTEXT_NAME", "test")
    # What a command may set for its process must not outlast the test.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    for setting in ("freeze", "set_threshold"):
        monkeypatch.setattr(gc, setting, lambda *_: None)
    torch.save(StatefulDataLoader(range(4)).state_dict(), "\xe9.pt")
    write_view(Path("view.json"), [process(0, 1, changed=1000, scopes={"note": "\xe9"})])

    def call(*args, stdout=None):
        stdout = stdout or io.TextIOWrapper(io.BytesIO(), "ascii")
        stderr = io.StringIO()
        with monkeypatch.context() as patch:
            for attribute, value in (
                ("argv", ["-", *args]),
                ("stdout", stdout),
                ("stderr", stderr),
            ):
                patch.setattr(sys, attribute, value)
            with pytest.raises(SystemExit) as end:
                importlib.import_module(f"torchkeel.{name}._cli").main()
        kept = isinstance(stdout.buffer, io.BytesIO) and not stdout.closed
        return end.value.code, stdout.buffer.getvalue().decode() if kept else "", stderr.getvalue()

    return call


@each_command
def test_a_command_tells_its_version(name, command):
    version = project(PACKAGES[0].with_name(name))["version"]
    assert command("--version") == (0, f"torchkeel-{name} {version}\n", "")


@each_command
def test_help_spells_out_every_option(name, command):
    main = importlib.import_module(f"torchkeel.{name}._cli")
    [app] = (value for value in vars(main).values() if isinstance(value, typer.Typer))
    for verb, each in typer.main.get_command(app).commands.items():
        code, text, _ = command(verb, "-h")
        options = [flag for param in each.params for flag in param.opts if flag.startswith("-")]
        assert (code, [flag for flag in options if flag not in text]) == (0, [])
        assert "--json" in options or (name, verb) == ("rpc", "run")


@each_printing_command
def test_any_text_prints_and_json_is_one_object_on_one_line(name, command):
    verb, *rest = GOOD[name]
    code, text, _ = command(verb, *rest)
    assert code == 0
    assert r"\xe9" in text or name == "rpc"
    code, text, _ = command(verb, "--json", *rest)
    [line] = text.splitlines()
    assert code == 0
    assert all(re.fullmatch("[a-z_]+", key) for key in json.loads(line))


@each_command
@pytest.mark.parametrize("path", ["no\x1b[2J\n`such`.json", "x" * 5000], ids=["missing", "long"])
def test_a_bad_path_exits_2_with_one_harmless_line_on_stderr(name, command, path):
    component = ["utils.echo"] if name == "roles" else []
    code, text, error = command(*BEFORE_A_PATH[name], path, *component)
    assert (code, text) == (2, "")
    assert error.startswith("error: ")
    assert error.removesuffix("\n").isprintable()
    assert ascii(path)[1:-1] in error


@each_printing_command
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
def test_a_closed_pipe_is_no_finding(name, command, flags):
    verb, *rest = GOOD[name]
    reader, writer = os.pipe()
    os.close(reader)
    with contextlib.suppress(BrokenPipeError), os.fdopen(writer, "w") as pipe:
        result = command(verb, *flags, *rest, stdout=pipe)
    assert result == (141, "", "")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize(
    ("name", "work", "args"),
    [
        ("rpc", "torchkeel.rpc.testing.check_backend", ["check", "socket"]),
        ("state", "torchkeel.state._cli.actions.inspect", GOOD["state"]),
    ],
)
def test_a_signal_unwinds_work_that_must_clean_up(command, monkeypatch, work, args, number, code):
    monkeypatch.setattr(work, lambda *_, **__: signal.raise_signal(number))
    # A background job ignores SIGINT, and without a handler SIGTERM would end the tests.
    before = signal.signal(number, signal.default_int_handler)
    try:
        assert command(*args) == (code, "", "")
    finally:
        signal.signal(number, before)
