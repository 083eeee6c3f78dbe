import asyncio
import contextlib
import contextvars
import errno
import itertools
import json
import os
import shutil
import signal
import stat
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packages.debuginfo.tests.helper import command, python, status
from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    InferenceContext,
    Key,
    _layout,
    annotate_profiler,
    push,
    record,
    scope,
)
from torchkeel.debuginfo._core import observers, scope_stack

TOKEN = Key("record.token", str, secret=True)


def only(folder):
    (process,) = status(folder)["processes"]
    return process


def contents(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    """The files of a finished job of three ranks."""
    monkeypatch.setenv("WORLD_SIZE", "3")
    files = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        with scope(step=rank), record(tmp_path):
            pass
        files += set(tmp_path.iterdir()) - set(files)
    return files


def test_every_entry_and_exit_shows_at_once(tmp_path):
    with scope(epoch=1), record(tmp_path / "new"):
        with scope(step=2, loss=float("nan"), done=False, note=None, text="é\0"):
            assert only(tmp_path / "new")["scopes"] == {
                "epoch": 1,
                "step": 2,
                "loss": "nan",
                "done": False,
                "note": None,
                "text": "é\0",
            }
        process = only(tmp_path / "new")
        assert (process["scopes"], process["state"]) == ({"epoch": 1}, "running")
        (file,) = (tmp_path / "new").iterdir()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert status(tmp_path / "new")["verdict"] == "finished"


def test_scopes_of_any_length_show_and_come_back_beside_another_observer(tmp_path):
    with record(tmp_path), annotate_profiler():
        for length in (0, *range(155, 175), 200):
            with scope(a="x" * length):
                with scope(b=1):
                    assert only(tmp_path)["scopes"] == {"a": "x" * length, "b": 1}
                assert only(tmp_path)["scopes"] == {"a": "x" * length}
        assert only(tmp_path)["scopes"] == {}


def test_an_inner_request_shows_none_of_an_outer_one(tmp_path):
    outer, inner = InferenceContext("a", model="m"), InferenceContext("b")
    with record(tmp_path), INFERENCE_CONTEXT.scope(outer), INFERENCE_CONTEXT.scope(inner):
        assert only(tmp_path)["scopes"] == {"inference_context.request_id": "b"}


def test_closing_restores_the_process(tmp_path):
    before = set(threading.enumerate()), dict(os.environ), set(Path("/dev/fd").iterdir())
    with record(tmp_path), record(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1
    assert (set(threading.enumerate()), dict(os.environ), set(Path("/dev/fd").iterdir())) == before


def test_a_write_by_a_child_that_has_no_record_yet_is_gone_at_the_next_scope(tmp_path):
    with record(tmp_path), scope(epoch=1):
        (file,) = tmp_path.iterdir()
        with scope(child=2):
            foreign = file.read_bytes()[_layout.LANES[0] : _layout.LANES[1]]
        with file.open("r+b") as shared:
            os.pwrite(shared.fileno(), foreign, _layout.LANES[0])
        with scope(step=3):
            assert only(tmp_path)["scopes"] == {"epoch": 1, "step": 3}


def test_the_record_and_the_profiler_come_and_go_on_two_threads(tmp_path, monkeypatch):
    def late(calls, original=observers._as_one):
        time.sleep(0.001)
        return original(calls)

    def annotate():
        for _ in range(50):
            annotate_profiler().close()

    monkeypatch.setattr(observers, "_as_one", late)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(annotate)
        while not other.done():
            record(tmp_path).close()
        other.result()
    assert (observers.present, observers.entered) == ((), None)


def test_a_task_that_moves_from_the_shared_lane_to_its_own_leaves_nothing_there(tmp_path):
    async def request(number):
        with scope(request=number):
            await asyncio.sleep(0)
            with scope(phase="reply"):
                pass

    async def main():
        await asyncio.gather(*map(request, range(len(_layout.LANES) - 1)))

    with record(tmp_path):
        asyncio.run(main())
        assert only(tmp_path)["threads"] == []


def test_scopes_that_a_task_opened_before_the_record_end_in_it_too(tmp_path):
    def shown():
        process = only(tmp_path)
        return process["scopes"], [thread["scopes"] for thread in process["threads"]]

    async def main():
        with scope(phase="startup"):
            stack.enter_context(record(tmp_path))
            return shown()

    with contextlib.ExitStack() as stack, scope(job=1):
        assert asyncio.run(main()) == ({"job": 1}, [{"job": 1, "phase": "startup"}])
        assert shown() == ({"job": 1}, [])


def test_a_scope_that_interrupts_a_threads_first_leaves_it_one_lane(tmp_path):
    class Interrupted(threading.Thread):
        pending = True

        @property
        def name(self):
            if self is threading.current_thread() and self.pending:
                self.pending = False
                push(TOKEN, "from a finalizer")
            return "worker"

        def run(self):
            with scope(step=1):
                pass
            self.threads = only(tmp_path)["threads"]

    with record(tmp_path):
        thread = Interrupted()
        thread.start()
        thread.join()
    assert (thread.pending, thread.threads) == (False, [])


def test_a_sigterm_handler_set_later_survives_closing(tmp_path):
    caught = []
    with record(tmp_path):
        previous = signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert caught


def test_each_task_has_its_own_scopes_and_the_file_does_not_grow(tmp_path):
    async def request(number, release):
        with scope(request=number):
            await release.wait()

    async def main():
        release = asyncio.Event()
        tasks = [asyncio.create_task(request(n, release), name=f"t{n}") for n in range(100)]
        await asyncio.sleep(0)
        during = only(tmp_path)["threads"]
        release.set()
        await asyncio.gather(*tasks)
        return during, only(tmp_path)["threads"]

    with record(tmp_path):
        during, after = asyncio.run(main())
    assert [thread["scopes"]["request"] for thread in during] == [*range(14), 99]
    assert during[3]["name"] == "t3"
    assert after == []
    assert len(contents(tmp_path)) == _layout.SIZE


def brief_scope():
    with scope(brief=True):
        pass


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_after_a_scope_in_another_context_the_thread_shows_its_own(tmp_path, in_a_thread):
    def shown():
        process = only(tmp_path)
        return [lane["scopes"] for lane in process["threads"]] + [process["scopes"]]

    def work():
        with scope(request="over"):
            inherited = contextvars.copy_context()
        for context in (inherited, contextvars.Context()):
            with scope(step=1):
                before = shown()
                context.run(brief_scope)
                assert {"step": 1} in before
                assert shown() == before
            context.run(brief_scope)
            assert shown() == [{}]

    with record(tmp_path), ThreadPoolExecutor(1) as pool:
        pool.submit(work).result() if in_a_thread else work()


def test_after_a_scope_in_another_context_the_task_shows_its_own(tmp_path):
    def shown():
        return [thread["scopes"] for thread in only(tmp_path)["threads"]]

    def suspended():
        with scope(request="other"):
            yield

    def nested():
        with scope(job=1):
            contextvars.Context().run(brief_scope)
            return shown()

    async def main():
        with scope(request="a"), scope(phase="serve"):
            seen = [contextvars.Context().run(nested), shown()]
            other, items = contextvars.Context(), suspended()
            other.run(next, items)
            brief_scope()
            seen.append(shown())
            other.run(items.close)
        return [*seen, shown()]

    own = [{"request": "a", "phase": "serve"}]
    with record(tmp_path):
        assert asyncio.run(main()) == [[{"job": 1}], own, own, []]


def test_a_child_that_a_task_forked_shows_the_tasks_scopes_until_it_leaves_them(tmp_path):
    script = """if True:
        import asyncio, os, sys
        from packages.debuginfo.tests.helper import status
        from torchkeel.debuginfo import record, scope

        def look():
            (own,) = (p for p in status(sys.argv[1])["processes"] if p["pid"] == os.getpid())
            print(sorted(own["scopes"]), own["threads"], flush=True)

        async def main():
            with scope(request="a"):
                with scope(phase="serve"):
                    if child := os.fork():
                        return os.waitpid(child, 0)
                    with scope(job=1):
                        look()
                    look()
                with scope(job=2):
                    pass
                look()
            look()
            os._exit(0)

        with record(sys.argv[1]), scope(host="h"):
            asyncio.run(main())
    """
    done = python(script, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "['host', 'job', 'phase', 'request'] []",
        "['host', 'phase', 'request'] []",
        "['host', 'request'] []",
        "['host'] []",
    ]


def test_after_a_callback_the_loop_does_not_show_the_request_that_scheduled_it(tmp_path):
    async def main():
        with scope(request="over"):
            asyncio.get_running_loop().call_soon(brief_scope)
        await asyncio.sleep(0)
        return only(tmp_path)["scopes"]

    with record(tmp_path), scope(service="a"):
        assert asyncio.run(main()) == {"service": "a"}


def test_oversized_values_are_cut_visibly(tmp_path):
    with record(tmp_path):
        with scope(prompt="x" * 10**6), scope(step=1):
            scopes = only(tmp_path)["scopes"]
            assert scopes["prompt"].endswith("...(cut from 1000000 characters)")
            assert scopes["step"] == 1
        with scope(**{f"key{n}": "語" * 150 for n in range(100)}), scope(**{"k" * 5000: 1}):
            assert "more values were cut" in only(tmp_path)["scopes"]["..."]


def test_secrets_never_reach_the_file(tmp_path):
    with pytest.raises(KeyError), record(tmp_path), TOKEN.scope("hunter2"), scope(step=1):  # noqa: PT012
        assert only(tmp_path)["scopes"] == {"record.token": "<secret>", "step": 1}
        raise KeyError(f"no user {TOKEN.get()}")
    assert only(tmp_path)["error"] == "KeyError: 'no user <secret>'"
    assert b"hunter2" not in contents(tmp_path)


def test_a_name_that_becomes_secret_is_wiped(tmp_path):
    with record(tmp_path), scope(**{"record.late": "hunter2"}):
        with scope(padding="x" * 100), scope(**{"record.late": "hunter3"}):
            pass
        Key("record.late", str, secret=True)
        assert b"hunter" not in contents(tmp_path)
        assert only(tmp_path)["scopes"] == {"record.late": "<secret>"}


@pytest.mark.parametrize("value", ["hunter2", "hunter2" + "x" * 190], ids=["short", "long"])
def test_a_name_that_becomes_secret_in_the_middle_of_a_write_is_not_written(tmp_path, value):
    """Another thread may run after any call, so declare the key after each in turn."""

    def declare_in_time(frame, event, argument):
        if event == "c_return" and next(calls) == moment:
            Key(name, str, secret=True)

    with record(tmp_path):
        for moment in itertools.count():
            name, calls = f"record.racing{len(value)}.{moment}", itertools.count()
            outer, inner = scope(**{name: value}), scope(step=1)
            with outer:
                sys.setprofile(declare_in_time)
                inner._enter()
                scope_stack.leave(inner)
                sys.setprofile(None)
                if not Key(name, str).secret:
                    break
                assert b"hunter2" not in contents(tmp_path)
    assert moment > 5


def test_a_failed_process_shows_where_it_failed(tmp_path):
    def train():
        with scope(step=3):
            raise ValueError("bad \x1b[2J[bold]batch")

    with pytest.raises(ValueError, match="bad"), record(tmp_path):
        train()
    view = status(tmp_path)
    assert (view["verdict"], view["exit_code"]) == ("failed", 1)
    assert view["processes"][0]["scopes"] == {"step": 3}
    assert view["processes"][0]["stack"][-1].endswith("in train")
    assert "ValueError: bad \\x1b[2J[bold]batch" in command("status", tmp_path).stdout


def test_values_stay_text_in_the_table(tmp_path):
    with record(tmp_path), scope(**{"user": "\x1b]0;x\x07[red]r[/red]:smile:", "a\x1b": "\r"}):
        table = command("status", tmp_path).stdout
    assert "[red]r[/red]:smile:" in table
    assert table.replace("\n", "").isprintable()


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="the job goes on") as warned:
        handles = [record(tmp_path / "file" / "records") for _ in range(2)]
    with handles[0], handles[1], scope(step=1):
        assert len(warned) == 1


def test_a_full_disk_leaves_no_file_and_does_not_raise_under_w_error(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        record(tmp_path).close()
    assert "No space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_reader_never_sees_half_of_a_write(tmp_path):
    stop = threading.Event()

    def write():
        while not stop.is_set():
            for number in (1, 10**15):
                with scope(a=number, b=number):
                    pass

    with record(tmp_path):
        thread = threading.Thread(target=write)
        thread.start()
        try:
            views = [status(tmp_path) for _ in range(20)]
        finally:
            stop.set()
            thread.join()
    for view in views:
        assert view["problems"] == []
        assert all(t["scopes"]["a"] == t["scopes"]["b"] for t in view["processes"][0]["threads"])


def flip(data, *offsets):
    data = bytearray(data)
    for offset in offsets:
        data[offset] ^= 0xFF
    return bytes(data)


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:30000], "truncated"),
        (lambda data: b"\x89PNG" * 100, "foreign"),
        (lambda data: b'{"a": 1}', "foreign"),
        (lambda data: b"{" + b"[" * 10**5, "foreign"),
        (lambda data: data[:16] + struct.pack("<I", 2) + data[20:], "newer"),
        (lambda data: flip(data, *[beat + 30 for beat in _layout.BEATS]), "torn"),
    ],
)
def test_a_bad_file_is_reported_and_the_others_are_shown(ranks, tmp_path, damage, word):
    ranks[1].write_bytes(damage(ranks[1].read_bytes()))
    view = status(tmp_path)
    assert [process["rank"] for process in view["processes"]] == [0, 2]
    assert (view["verdict"], view["missing_ranks"], view["suspects"]) == ("partial", [1], [])
    (problem,) = view["problems"]
    assert word in problem["problem"]
    assert ranks[1].name in command("status", tmp_path).stdout


def test_a_torn_lane_hides_only_its_scopes(ranks, tmp_path):
    ranks[1].write_bytes(flip(ranks[1].read_bytes(), _layout.LANES[0] + 80))
    view = status(tmp_path)
    assert [process["scopes"] for process in view["processes"]] == [{"step": 0}, {}, {"step": 2}]
    assert "torn" in view["problems"][0]["problem"]


def test_stray_files_and_pipes_do_not_stop_or_spoil_a_report(ranks, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "notes\x1b.txt").write_text("hello")
    view = status(tmp_path)
    assert (view["verdict"], len(view["problems"])) == ("finished", 2)
    assert "notes\\x1b.txt: foreign" in command("status", tmp_path).stdout


def test_a_copy_of_a_live_record_is_not_called_dead(tmp_path):
    with record(tmp_path / "live"):
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
        assert status(tmp_path / "copy")["suspects"] == []
        assert len(status(tmp_path / "copy", tmp_path / "live")["processes"]) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_view_reads_like_the_records(ranks, tmp_path_factory, encoding):
    original = status(ranks[0].parent)
    file = tmp_path_factory.mktemp("view") / "node.json"
    file.write_text(json.dumps(original, indent=2), encoding=encoding, newline="\r\n")
    assert status(file) == original


def test_a_view_can_come_through_a_pipe(ranks, tmp_path):
    original = status(tmp_path)
    os.mkfifo(pipe := tmp_path / ".pipe")
    writer = threading.Thread(target=pipe.write_text, args=(json.dumps(original),), daemon=True)
    writer.start()
    assert status(pipe) == original
    writer.join()


def test_a_record_of_format_1_still_opens():
    view = status(Path(__file__).with_name("data") / "format-1.debuginfo")
    (process,) = view["processes"]
    assert (process["rank"], process["scopes"]) == (0, {"step": 3, "phase": "forward"})
    assert view["suspects"][0]["reason"].endswith("ValueError: bad batch")


@given(st.sets(st.integers(0, 40)))
def test_sets_of_ranks_are_spelled_without_loss(members):
    assert _layout.parse_ranks(_layout.spell_ranks(members)) == members


@pytest.mark.parametrize("args", [["missing"], ["."], [".", "--stalled-after=nan"]])
def test_bad_input_exits_with_2(tmp_path, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    done = command("status", *args)
    assert (done.exit_code, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ")
