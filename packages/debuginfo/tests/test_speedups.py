"""The C extension gives what the Python code gives, and the package works without it."""

import asyncio
import contextlib
import contextvars
import copy
import functools
import gc
import itertools
import pickle
import re
import shutil
import sys
import sysconfig
import tempfile
import textwrap
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from integration_tests.harness import run_command, wait_until
from packages.debuginfo.tests.helper import status
from torchkeel.debuginfo import Key, Scope, _layout, bind, current, install, push, record, scope
from torchkeel.debuginfo._core import frames, mirror, scopes
from torchkeel.debuginfo._core.fields import speedups

HEADERS = Path(sysconfig.get_path("include"), "Python.h")
pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and HEADERS.exists()), reason="needs a C compiler and Python's headers"
)
NUMBER = Key("speedups.number", int)
runs = itertools.count()


@contextlib.contextmanager
def in_python():
    with (
        mock.patch.object(scopes, "_make", None),
        mock.patch.object(Scope, "__enter__", Scope._enter),
        mock.patch.object(Scope, "__exit__", frames._exit),
    ):
        yield


def test_it_was_built():
    assert speedups is not None, "install packages/debuginfo again, with pip's --verbose"


@pytest.mark.parametrize("where", ["main", "thread", "task"])
def test_the_usual_scope_runs_no_python_once_it_is_made(tmp_path, where):
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("torchkeel."):
            called.add(frame.f_code.co_name)

    def work():
        with scope(epoch=1):
            sys.setprofile(note)
            with scope(step=2), NUMBER.scope(-3), scope(phase="forward"):
                pass
            sys.setprofile(None)

    async def task():
        with install():
            work()

    ways = {"main": work, "thread": lambda: in_thread(work), "task": lambda: asyncio.run(task())}
    with record(tmp_path):
        ways[where]()
    # torch 2.9's stash needs help.
    assert called - {"_stash_with_reference", "_add_reference"} == {"scope"}


EDGES = [0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, "x" * 200, "x" * 201, "\x7f", "%d", ""]
values = st.sampled_from(EDGES) | st.integers() | st.text("ab ~\n\0é") | st.booleans() | st.none()
NAMES = ["a", "b", "", "%s", "é", "a\0", "n" * 200, "n" * 201, NUMBER.name]


def examples(cases):
    return lambda test: functools.reduce(lambda test, case: example(case)(test), cases, test)


@given(st.dictionaries(st.sampled_from(NAMES), values))
@example({"n" * 199 + last: "x" * 200 for last in "abcdef"})
@examples({name: value} for name in NAMES for value in [*EDGES, "\x1f", " ~"])
def test_both_check_and_encode_alike(given_values):
    def outcome():
        try:
            return scope(**given_values).__getstate__()
        except TypeError as error:
            return str(error)

    with in_python():
        expected = outcome()
    assert outcome() == expected


def in_thread(function):
    thread = threading.Thread(target=function, name="worker")
    thread.start()
    thread.join()


class Run:
    """Runs a tree of steps, and notes all that Python, C++ and `status` could see after each."""

    def __init__(self, tree):
        self.late = f"late{next(runs):07}"
        self.seen, self.contexts, self.times = [], [contextvars.Context()], {}
        with tempfile.TemporaryDirectory() as folder, record(folder):
            (self.file,) = Path(folder).iterdir()
            self.walk(tree)

    def look(self):
        links, link = [], mirror.saved()
        while link is not None:
            links.append(link[0])
            link = link[1]
        data, lanes = self.file.read_bytes(), []
        for at in _layout.LANES:
            text = _layout.read_block(data, at + _layout.LANE_HEAD.size, at + _layout.LANE_SIZE)
            changed = _layout.LANE_HEAD.unpack_from(data, at)[0]
            moved = at in self.times and changed > self.times[at]
            self.times[at] = changed
            lanes.append((moved, re.sub(rb"\xff.{8}", b"|", text, flags=re.S)))
        top = frames.top()
        facts = (dict(current()), links, lanes, top and top.depth)
        self.seen.append(repr(facts).replace(self.late, "late"))

    def walk(self, tree):
        for step, value, inner in tree:
            getattr(self, step)(value, lambda inner=inner: self.look() or self.walk(inner))
            self.look()

    def nest(self, value, rest):
        with scope(a=value, **{self.late: "private"}):
            self.contexts.append(contextvars.copy_context())
            rest()

    def fill(self, value, rest):
        with contextlib.ExitStack() as stack:
            for level in range(70):
                stack.enter_context(scope(level=level, word="x" * 7))
            rest()

    def fail(self, value, rest):
        try:
            with scope(b=value):
                rest()
                raise KeyError
        except KeyError as error:
            self.seen.append(repr(error.__notes__).replace(self.late, "late"))

    def leak(self, value, rest):
        with scope(c=1):
            push(NUMBER, 1)
            rest()

    def suspend(self, value, rest):
        def generator():
            with scope(d=value):
                yield

        suspended = generator()
        next(suspended)
        with scope(e=2):
            suspended.close()
            rest()

    def hide(self, value, rest):
        Key(self.late, str, secret=True)
        rest()

    def inherit(self, value, rest):
        self.contexts[-1].copy().run(self.nest, value, rest)

    def bound(self, value, rest):
        bind(rest)()

    def thread(self, value, rest):
        in_thread(lambda: self.nest(value, rest))

    def lend(self, value, rest):
        context = contextvars.copy_context()
        in_thread(lambda: context.run(rest))

    def afresh(self, value, rest):
        contextvars.Context().run(self.nest, value, rest)

    def move(self, value, rest):
        context, moving = contextvars.copy_context(), [scope(below=1), scope(f=value)]
        in_thread(lambda: [context.run(each.__enter__) for each in moving])
        with scope(g=1):
            for each in reversed(moving):
                context.run(each.__exit__, None, None, None)
                self.seen.append(mirror.saved() is None)
            rest()

    def reenter(self, value, rest):
        context, inner = contextvars.Context(), scope(h=value)
        context.run(inner.__enter__)
        with scope(i=1):
            rest()
        context.run(self.nest, value, self.look)
        context.run(inner.__exit__, None, None, None)

    def expire(self, value, rest):
        with scope(j=1):
            push(NUMBER, 2)
            frames.keep_top_while(lambda frame: False)
            self.nest(value, rest)

    def backward(self, value, rest):
        x = torch.ones((), requires_grad=True)
        x.register_hook(lambda _: rest())
        x.backward()

    def task(self, value, rest):
        async def main():
            self.nest(value, rest)

        self.nest(value, rest) if asyncio._get_running_loop() else asyncio.run(main())

    def tasks(self, value, rest):
        async def request(name):
            with scope(request=name):
                await asyncio.sleep(0)
                asyncio.get_running_loop().call_soon(self.nest, value, self.look)
                with scope(k=value):
                    await asyncio.sleep(0)
                    self.look()
                self.look()
            self.look()

        async def main():
            with scope(server=1):
                await asyncio.gather(request("a"), request("b"))
                rest()
            await asyncio.gather(request("c"), request("d"))

        rest() if asyncio._get_running_loop() else asyncio.run(main())

    def patch(self, value, rest):
        with install():
            rest()


STEPS = [
    *("nest", "fill", "fail", "leak", "suspend", "hide", "inherit", "bound", "thread", "task"),
    *("lend", "afresh", "move", "reenter", "expire", "backward", "tasks", "patch"),
]
steps = st.sampled_from(["nest", "nest", *STEPS])
trees = st.recursive(
    st.just([]), lambda inner: st.lists(st.tuples(steps, values, inner), max_size=3), max_leaves=8
)


def chain(*names):
    return [(names[0], 1, chain(*names[1:])), ("nest", 2, [])] if names else []


@given(trees)
@examples(chain(*pair) for pair in itertools.product(STEPS, repeat=2))
@examples([("nest", value, [])] for value in [*EDGES, 0.5, "é\n"])
@example(chain(*["thread"] * 17))
@example(chain("nest", "lend", "backward", "afresh"))
@example(chain("nest", "lend", "nest"))
@example(chain("nest", "afresh", "inherit"))
@example(chain("nest", "nest", "hide"))
@example(chain("nest", "task", "nest"))
@example(chain("thread", "nest", "inherit", "fail"))
@example(chain("fill", "fill", "nest"))
def test_both_show_the_same_values_mirror_and_record(tree):
    with in_python():
        expected = Run(tree).seen
    assert Run(tree).seen == expected


def test_both_fill_a_lane_to_its_last_byte_and_no_further():
    def brim(last):
        tree = [("nest", "x" * last, [])]
        for _ in range(8):
            tree = [("nest", "x" * 200, tree)]
        return tree

    cut = set()
    for last in range(60, 100):
        with in_python():
            expected = Run(brim(last)).seen
        assert Run(brim(last)).seen == expected
        cut.add("x...(" in "".join(expected))
    assert cut == {False, True}


def in_a_process(script, *args):
    return run_command([sys.executable, "-c", textwrap.dedent(script), *args]).stdout.strip()


@pytest.mark.parametrize("built", ["with", "without"])
def test_a_finalizer_may_open_a_scope_whenever_garbage_is_collected(built, monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    script = """
        import gc, sys
        if sys.argv[1] == "without":
            sys.modules["torchkeel.debuginfo._speedups"] = None
        from torchkeel.debuginfo import current, scope

        @scope(phase="data")
        def batches():
            yield

        class Garbage:
            def __init__(self):
                self.cycle, self.batches = self, batches()
                next(self.batches)

            def __del__(self):
                with scope(closing=1):
                    pass

        gc.freeze()
        for threshold in range(1, 30):
            gc.set_threshold(threshold)
            for step in range(500):
                Garbage(), [[] for _ in range(step % 7)]
                with scope(step=step):
                    scope(other=1)._enter()
                    assert current() == {"step": step, "other": 1}
        print(gc.isenabled())
    """
    assert in_a_process(script, built) == "True"


def test_a_thread_that_gets_an_ended_threads_id_still_looks_for_a_loop():
    async def request():
        with scope(request="a"):
            return mirror.saved()

    def first(switches):
        for _ in range(switches):
            contextvars.Context().run(int)
        scope(left_open=1).__enter__()
        contexts.append(contextvars.copy_context())
        mirror.restore(None)

    def second():
        with scope(worker=1):
            found.append(contexts[-1].run(asyncio.run, request()))

    contexts, found = [], []
    for switches in range(8):
        for work in (functools.partial(first, switches), second):
            thread = threading.Thread(target=work)
            thread.start()
            task = Path(f"/proc/self/task/{thread.native_id}")
            thread.join()
            wait_until(lambda task=task: not task.exists(), "the thread's id to be free")
    assert found == [None] * 8


def test_an_interrupt_while_a_task_leaves_a_scope_does_not_stop_it_halfway(tmp_path):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is mirror.leave_in_loop.__code__:
            raise KeyboardInterrupt  # This also removes the hook.

    async def request():
        with scope(request="a"):
            await asyncio.sleep(0)  # The extension hands an earlier step's scope to Python.
            sys.setprofile(interrupt)

    async def main():
        with pytest.raises(KeyboardInterrupt):
            await request()
        return current(), mirror.saved(), status(tmp_path)["processes"][0]["threads"]

    with record(tmp_path), install():
        assert asyncio.run(main()) == ({}, None, [])


def test_a_second_import_leaves_the_first_its_values_and_secrets(tmp_path):
    script = """
        import importlib, pathlib, sys
        import torchkeel.debuginfo as first

        token = first.Key("token", str, secret=True)
        with first.record(sys.argv[1]):
            for name in [name for name in sys.modules if name.startswith("torchkeel")]:
                del sys.modules[name]
            second = importlib.import_module("torchkeel.debuginfo")
            with token.scope("hunter2"), second.scope(a=1):
                (file,) = pathlib.Path(sys.argv[1]).iterdir()
                print(token.get(), second.current(), b"hunter2" in file.read_bytes())
    """
    assert in_a_process(script, tmp_path) == "hunter2 {'a': 1} False"


def test_it_stands_back_where_threads_are_told_apart_otherwise_as_by_gevent():
    script = """
        import _thread, threading
        threading.get_ident = lambda: _thread.get_ident()
        from torchkeel.debuginfo._core.fields import speedups
        print(speedups)
    """
    assert in_a_process(script) == "None"


def test_no_path_leaks_memory_or_references(tmp_path):
    def work():
        for step in range(300):
            with contextlib.suppress(KeyError), scope(step=1000 + step), scope(phase=f"p{step}"):
                with scope(loss=0.5), contextlib.suppress(TypeError):
                    NUMBER.scope("wrong")
                contextvars.Context().run(scope(a=1)(current))
                if step % 2:
                    raise KeyError

    def counts():
        while gc.collect():  # What other tests left takes several passes.
            pass
        return sys.getallocatedblocks(), sys.getrefcount(None), sys.getrefcount(frames.Frame)

    with record(tmp_path):
        work()
        before = counts()
        for _ in range(5):
            work()
        after = counts()
    assert after == pytest.approx(before, abs=300)  # The heartbeat allocates too.


def test_a_cycle_through_a_frame_is_collected():
    freed = []

    class Holder:
        def __del__(self):
            freed.append(True)

    holder = Holder()
    with scope(holder=holder), scope(step=1):
        holder.function = bind(print)
    del holder
    gc.collect()
    assert freed


def test_a_scope_is_copied_and_pickled_as_it_is_without_the_extension():
    stored = (
        b"\x80\x02ctorchkeel.debuginfo._core.scopes\nScope\n)\x81N}(X\x08\x00\x00\x00_encodedC\x05"
        b"a\x00i1\x00X\x06\x00\x00\x00_plain\x88X\x07\x00\x00\x00_values}X\x01\x00\x00\x00aK\x01su"
        b"\x86b."
    )
    made = scope(a=1)
    for same in (pickle.loads(stored), pickle.loads(pickle.dumps(made)), copy.deepcopy(made)):
        with same:
            assert (current(), mirror.saved()[0]) == ({"a": 1}, b"a\0i1\0")


def test_the_tests_of_scopes_and_the_record_pass_without_it(tmp_path):
    script = (
        "import sys, pytest; sys.modules['torchkeel.debuginfo._speedups'] = None;"
        "from torchkeel.debuginfo._core.fields import speedups; assert speedups is None;"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    names = ("scopes", "carry", "record", "abandoned")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    done = run_command([sys.executable, "-c", script, *options, *files], timeout=280)
    assert " passed" in done.stdout
