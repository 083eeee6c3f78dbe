"""Backends, propagators, options and the command that lists backends."""

import contextlib
import contextvars
import json
import sys

import pytest
from typer.testing import CliRunner

from packages.rpc.tests.helper import echo, throw
from torchkeel import rpc
from torchkeel.rpc import _cli, _registry, testing
from torchkeel.rpc._backends.inproc import InprocBackend
from torchkeel.rpc._core import propagation


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(_registry, "_registered", {})
    monkeypatch.setattr(propagation, "_warned", set())

    def write(group, **targets):
        info = tmp_path / "site/plug-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
        lines = "".join(f"{name} = {target}\n" for name, target in targets.items())
        (info / "entry_points.txt").write_text(f"[torchkeel.rpc.{group}]\n{lines}")
        (info.parent / "exits_on_import.py").write_text("raise SystemExit('\\x1b[31m[bold]')")
        monkeypatch.syspath_prepend(info.parent)
        propagation.installed.cache_clear()

    yield write
    propagation.installed.cache_clear()
    sys.modules.pop("exits_on_import", None)


@pytest.fixture
def alone(tmp_path):
    def start(backend, **options):
        settings = rpc.RpcBackendOptions(init_method=(tmp_path / "store").as_uri(), **options)
        rpc.init_rpc("solo", backend, 0, 1, settings)
        try:
            return rpc.rpc_sync("solo", echo, ("works",))
        finally:
            rpc.shutdown()

    return start


def test_a_registered_backend_is_listed_and_usable_in_any_case(alone):
    rpc.register_backend("Mine", InprocBackend)
    assert rpc.list_backends() == ["inproc", "mine", "process_group", "socket"]
    assert rpc.is_backend_registered("MINE")
    assert not rpc.is_backend_registered("yours")
    assert alone("mInE") == "works"


@pytest.mark.parametrize("name", ["socket", "SOCKET", "tensorpipe", "", "a b"])
def test_a_taken_or_malformed_name_is_refused(name):
    with pytest.raises(ValueError, match=r"already registered|expected letters"):
        rpc.register_backend(name, InprocBackend)


def test_an_unknown_name_lists_the_known_and_the_nearest(alone, monkeypatch):
    text = r"'sockit'; choose from inproc, process_group, socket \(did you mean 'socket'"
    with pytest.raises(rpc.UnknownBackendError, match=text):
        alone("sockit")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(rpc.UnknownBackendError, match=text):
        rpc.init_rpc("solo", "sockit", 0, 1)


def test_a_broken_plug_in_harms_only_itself(install, alone):
    good = f"{InprocBackend.__module__}:InprocBackend"
    install("backends", bad="exits_on_import:Backend", good=good, socket="exits_on_import:X")
    with pytest.raises(rpc.InitError, match="'bad' failed to load from exits_on_import"):
        alone("bad")
    assert alone("good") == alone("socket") == "works"
    rows = json.loads(CliRunner().invoke(_cli.app, ["backends", "--json"]).stdout)["backends"]
    assert [row["name"] for row in rows if not row["available"]] == ["bad"]
    table = CliRunner().invoke(_cli.app, ["backends"], env={"COLUMNS": "300"}).stdout
    assert r"\x1b[31m[bold]" in table


@pytest.mark.parametrize(
    "argv",
    [
        ["check", "nope"],
        ["check", "socket", "--option", "x"],
        ["run", "missing.py"],
        ["run", "-m", "no.such"],
    ],
)
def test_bad_input_to_the_command_exits_2(argv):
    done = CliRunner().invoke(_cli.app, argv)
    assert (done.exit_code, done.stderr[:7]) == (2, "error: ")


def test_a_misspelt_option_is_an_error(alone):
    for kind in (rpc.RpcBackendOptions, rpc.TensorPipeRpcBackendOptions):
        with pytest.raises(TypeError, match="did you mean 'rpc_timeout'"):
            kind(rpc_timout=1)
        with pytest.raises(AttributeError, match="did you mean 'rpc_timeout'"):
            kind().rpc_timout = 1
    with pytest.raises(rpc.InitError, match="did you mean 'transport'"):
        alone("socket", backend_options={"transprot": "tcp"})


def test_options_check_their_values_and_hide_the_key():
    options = rpc.RpcBackendOptions(key="hunter2", device_maps={"a": {0: 1}})
    assert "hunter2" not in repr(options)
    for clash in ({0: 2}, {2: 1}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("a", clash)
    with pytest.raises(ValueError, match="0 or more seconds"):
        options.rpc_timeout = -1


tag = contextvars.ContextVar("tag", default=None)


class Carrier:
    capture = tag.get

    @staticmethod
    @contextlib.contextmanager
    def restore(data):
        tag.set(data)
        with contextlib.suppress(KeyError):  # It must not get to swallow the function's error.
            yield


class Broken:
    capture = restore = staticmethod(lambda *_: 1 / 0)


def read_tag():
    return tag.get()


class ReadsTheTag:
    def __reduce__(self):
        return read_tag, ()


def test_propagators_carry_context_and_a_broken_one_warns_once(install, caplog):
    install("propagators", broken=f"{__name__}:Broken", tag=f"{__name__}:Carrier", gone="nowhere")
    with testing.Cluster(3):
        token = tag.set(b"step 7")
        assert rpc.rpc_sync(1, rpc.rpc_sync, (2, read_tag)) == b"step 7"
        assert rpc.remote(1, echo, (ReadsTheTag(),)).to_here() == b"step 7"
        with pytest.raises(KeyError):
            rpc.rpc_sync(1, throw, (KeyError(),))
        tag.reset(token)
        assert rpc.rpc_sync(1, read_tag) is None
    assert [caplog.text.count(f"propagator '{name}'") for name in ("broken", "gone")] == [1, 1]
