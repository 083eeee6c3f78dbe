import asyncio
import contextlib
import contextvars
import copy
import gc
import pickle
import sys
import threading
import time
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packages.debuginfo.tests.helper import python
from torchkeel import debuginfo
from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    DebugInfoError,
    InferenceContext,
    Key,
    _machine,
    bind,
    current,
    peek,
    pop,
    push,
    scope,
)
from torchkeel.debuginfo._core import torch_tls

COUNT = Key("scopes.count", int)
LABEL = Key("scopes.label", str)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert current() == {}
    assert torch_tls.saved() is None


def test_the_public_names():
    assert " ".join(debuginfo.__all__) == (
        "INFERENCE_CONTEXT DebugInfoError Handle InferenceContext Key LogFilter NonFiniteError "
        "Report Scope Suspect annotate_profiler bind bind_loader current export include_dir "
        "install instrument peek pop push record scope span_processor status"
    )
    assert all(hasattr(debuginfo, name) for name in debuginfo.__all__)


trees = st.recursive(
    st.just([]),
    lambda inner: st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.integers() | st.text() | st.none()),
            st.booleans(),
            inner,
        ),
        max_size=3,
    ),
    max_leaves=8,
)


@given(trees)
def test_scopes_nest_like_dicts_and_restore_on_errors(tree):
    def walk(children, expected):
        for values, fails, inner in children:
            with contextlib.suppress(KeyError), scope(**values):
                assert current() == expected | values
                walk(inner, expected | values)
                if fails:
                    raise KeyError
            assert current() == expected

    walk(tree, {})


def test_a_key_reads_what_a_scope_names():
    with scope(**{"scopes.count": 1}), COUNT.scope(2):
        assert COUNT.get() == 2
    assert COUNT.get(None) is None
    with pytest.raises(LookupError, match=r"'scopes\.count'.*open a scope"):
        COUNT.get()


def test_current_is_a_read_only_snapshot():
    with scope(a=1):
        seen = current()
        with scope(a=2), pytest.raises(TypeError):
            seen["a"] = 3
    assert seen == {"a": 1}


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: COUNT.scope("7"),
        lambda: scope(**{"scopes.count": 1.5}),
        lambda: push(COUNT, None),
        lambda: Key("scopes.count", str),
    ],
)
def test_a_wrong_type_names_the_key(attempt):
    with pytest.raises(TypeError, match=r"key 'scopes\.count'.* int, found") as caught:
        attempt()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, DebugInfoError)
    assert str(copy) == str(caught.value)


def test_a_value_from_before_the_declaration_is_checked_when_read():
    with scope(**{"scopes.late": "text"}), pytest.raises(TypeError, match=r"scopes\.late"):
        Key("scopes.late", int).get()


def test_keys_take_unions_generics_and_ints_for_floats():
    for key, value in [
        (Key("scopes.union", int | None), None),
        (Key("scopes.list", list[int]), [1]),
        (Key("scopes.rate", float), 1),
    ]:
        with key.scope(value):
            assert pickle.loads(pickle.dumps(key)).get() == value


@pytest.mark.parametrize(("name", "kind"), [("", int), ("a\nb", int), (3, int), ("scopes.x", 3)])
def test_a_bad_declaration_is_refused(name, kind):
    with pytest.raises(DebugInfoError):
        Key(name, kind)


@pytest.mark.parametrize(
    "call", [scope(a=1), bind, peek, debuginfo.bind_loader, debuginfo.record, debuginfo.status]
)
def test_an_argument_of_the_wrong_kind_is_named(call):
    with pytest.raises(DebugInfoError, match=r"expected .*, found (int|3)"):
        call(3)


def test_keys_of_one_name_are_equal_and_a_snapshot_pickles():
    assert {COUNT, Key("scopes.count", int)} == {COUNT} != {LABEL}
    assert repr(COUNT) == "Key('scopes.count', int)"
    with COUNT.scope(1):
        assert pickle.loads(pickle.dumps(current())) == {"scopes.count": 1}


def test_pop_and_peek_want_their_key_on_top():
    push(COUNT, 1)
    push(LABEL, "x")
    for action in (pop, peek):
        with pytest.raises(DebugInfoError, match=r"found 'scopes\.label'"):
            action(COUNT)
    assert (peek(LABEL), pop(LABEL), pop(COUNT)) == ("x", "x", 1)
    with pytest.raises(LookupError, match="found nothing"):
        pop(COUNT)
    with COUNT.scope(1), pytest.raises(DebugInfoError, match="from a scope"):
        pop(COUNT)


def test_a_scope_ends_what_was_pushed_inside_it():
    @contextlib.contextmanager
    def wrapped():
        with scope(a=1):
            yield

    for manager in (scope(a=1), wrapped()):
        with manager:
            push(COUNT, 1)
        assert current() == {}


def test_one_scope_serves_recursion_and_threads():
    barrier = threading.Barrier(4)
    seen = []

    @scope(a=1)
    def descend(depth):
        if depth:
            return descend(depth - 1)
        barrier.wait(60)
        return dict(current())

    threads = [
        threading.Thread(target=lambda: seen.append((descend(200), dict(current()))))
        for _ in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert seen == [({"a": 1}, {})] * 4


def test_a_decorated_generator_keeps_its_scopes_to_itself():
    @scope(a=1)
    def numbers():
        with scope(b=2):
            try:
                sent = yield dict(current())
                yield sent, dict(current())
            except KeyError:
                yield "caught", dict(current())
        return dict(current())

    generator = numbers()
    with scope(step=1):
        assert next(generator) == {"step": 1, "a": 1, "b": 2}
        assert current() == {"step": 1}
    assert generator.send("hi") == ("hi", {"a": 1, "b": 2})
    assert generator.throw(KeyError()) == ("caught", {"a": 1, "b": 2})
    with pytest.raises(StopIteration) as stop:
        next(generator)
    assert stop.value.value == {"a": 1}


def test_decorated_coroutines_and_async_generators_keep_their_scopes():
    closed = []

    @scope(a=1)
    async def tokens():
        try:
            while True:
                await asyncio.sleep(0)
                yield dict(current())
        finally:
            closed.append(dict(current()))

    @scope(b=2)
    async def main():
        async with contextlib.aclosing(tokens()) as stream:
            return await anext(stream), dict(current())

    assert asyncio.run(main()) == ({"a": 1, "b": 2}, {"b": 2})
    assert closed == [{"a": 1, "b": 2}]


def test_an_error_thrown_into_a_decorated_async_generator_arrives_in_its_scope():
    @scope(a=1)
    async def tokens():
        try:
            yield
        except KeyError:
            yield dict(current())

    async def main():
        async with contextlib.aclosing(tokens()) as stream:
            await anext(stream)
            return await stream.athrow(KeyError()), dict(current())

    assert asyncio.run(main()) == ({"a": 1}, {})


def test_a_plain_generator_that_ends_late_takes_only_its_own_scope():
    def leaky():
        with scope(a=1):
            yield

    generator = leaky()
    next(generator)
    with scope(b=2):
        generator.close()
        assert current() == {"b": 2}
    generator = leaky()
    with scope(b=2):
        next(generator)
    with scope(c=3):
        generator.close()
        assert current() == {"c": 3}


def test_an_empty_context_on_the_same_thread_sees_nothing():
    with scope(a=1):
        assert contextvars.Context().run(current) == {}


def test_values_are_released_and_references_balance():
    class Thing:
        pass

    thing = Thing()
    before = sys.getrefcount(thing)
    gc.disable()
    try:
        for _ in range(100):
            with scope(thing=thing), scope(a=1):
                pass
        assert sys.getrefcount(thing) == before
    finally:
        gc.enable()


def test_work_that_hands_itself_on_does_not_keep_its_past():
    class Thing:
        pass

    first = Thing()
    alive = weakref.ref(first)

    def generation(thing):
        with scope(thing=thing):
            return bind(generation)

    job = generation(first)
    del first
    for _ in range(400):
        job = job(None)
    assert alive() is None


@pytest.mark.parametrize("wrap", [lambda function: function, bind], ids=["plain", "bound"])
def test_a_callback_that_schedules_itself_does_not_keep_its_past(wrap):
    class Thing:
        pass

    async def main():
        loop, first = asyncio.get_running_loop(), Thing()
        alive, kept = weakref.ref(first), loop.create_future()

        def tick(thing, remaining):
            with scope(thing=thing):
                if remaining:
                    loop.call_soon(wrap(tick), None, remaining - 1)
                else:
                    kept.set_result(alive() is not None)

        loop.call_soon(tick, first, 400)
        del first
        return await kept

    assert not asyncio.run(main())


def test_an_exception_gets_one_note_with_the_innermost_values():
    with pytest.raises(KeyError) as caught, scope(step=3), scope(phase="a\nb"):
        raise KeyError
    assert caught.value.__notes__ == ["debuginfo: step=3 phase='a\\nb'"]


def test_running_out_of_stack_in_scopes_is_noted_and_leaves_none_open():
    def descend(depth):
        with scope(depth=depth):
            descend(depth + 1)

    with pytest.raises(RecursionError) as caught, scope(step=3):
        descend(0)
    assert caught.value.__notes__[0].startswith("debuginfo: step=3 depth=")


@pytest.mark.parametrize("recorded", [False, True])
def test_a_decorated_function_that_runs_out_of_stack_leaves_no_scope_open(tmp_path, recorded):
    @scope(request=["r1"])
    def descend():
        descend()

    def start(padding):
        return start(padding - 1) if padding else descend()

    with debuginfo.record(tmp_path) if recorded else contextlib.nullcontext():
        for padding in range(4):
            with pytest.raises(RecursionError, match="debuginfo: request="):
                start(padding)
            assert (current(), torch_tls.saved()) == ({}, None)


def test_an_interrupted_entry_leaves_nothing_open(tmp_path):
    class Interrupting:
        def __repr__(self):
            raise KeyboardInterrupt

    with debuginfo.record(tmp_path):
        with contextlib.suppress(KeyboardInterrupt), scope(request=Interrupting()):
            pytest.fail("the record shows each value at entry")
        assert (current(), torch_tls.saved()) == ({}, None)


def test_threads_that_share_a_scope_keep_their_own_values():
    given = {"phase": "forward"}
    shared, inside, seen = scope(**given), threading.Barrier(4, timeout=10), {}
    given["phase"] = "changed"

    def serve(request):
        with scope(request=request), shared:
            inside.wait()
            seen[request] = dict(current())

    threads = [threading.Thread(target=serve, args=(request,)) for request in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {request: {"request": request, "phase": "forward"} for request in range(4)}


def test_awkward_values_and_exceptions_change_nothing():
    @dataclass(frozen=True)
    class FrozenError(Exception):
        pass

    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    values = {"a": 10**5000, "b": Unprintable(), "c": "\ud800\0", "d": np.int64(3), "": 1}
    with pytest.raises(FrozenError), scope(**values):
        raise FrozenError
    with pytest.raises(KeyError, match="d=3"), scope(**values):
        raise KeyError


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later ones collect only between lines")
def test_a_finalizer_may_open_a_scope_whenever_garbage_is_collected():
    script = """if True:
        import gc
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
            for step in range(150):
                Garbage(), [[] for _ in range(step % 7)]
                with scope(step=step):
                    scope(other=1)._enter()
                    assert current() == {"step": step, "other": 1}
        print(gc.isenabled())
    """
    done = python(script, PYTHONMALLOC="debug")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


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


def test_a_scope_is_copied_and_pickled_and_an_old_pickle_opens():
    stored = (
        b"\x80\x02ctorchkeel.debuginfo._core.scopes\nScope\n)\x81N}(X\x08\x00\x00\x00_encodedC\x05"
        b"a\x00i1\x00X\x06\x00\x00\x00_plain\x88X\x07\x00\x00\x00_values}X\x01\x00\x00\x00aK\x01su"
        b"\x86b."
    )
    made = scope(a=1)
    for same in (pickle.loads(stored), pickle.loads(pickle.dumps(made)), copy.deepcopy(made)):
        with same:
            assert (current(), torch_tls.saved()[0]) == ({"a": 1}, b"a\0i1\0")


def test_a_deadline_survives_pickle_on_one_machine():
    request = InferenceContext("r1", "m", "2", time.monotonic() + 100)
    with INFERENCE_CONTEXT.scope(request):
        assert pickle.loads(pickle.dumps(INFERENCE_CONTEXT.get())) == request
    assert InferenceContext("r", deadline=time.monotonic() - 1).expired()
    assert not InferenceContext("r").expired()


@pytest.mark.parametrize("other_host", [False, True])
def test_a_deadline_keeps_its_meaning_under_another_clock(monkeypatch, other_host):
    data = pickle.dumps(InferenceContext("r1", deadline=time.monotonic() + 100))
    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 86400)
    if other_host:
        monkeypatch.setattr(_machine, "identity", lambda namespace: "elsewhere")
    assert 50 < pickle.loads(data).remaining() <= 100.01


def test_a_deadline_on_the_wall_clock_is_refused():
    with pytest.raises(DebugInfoError, match=r"time\.monotonic\(\) \+ seconds"):
        InferenceContext("r", deadline=time.time() + 5)
    with pytest.raises(TypeError, match="request_id should be a str"):
        InferenceContext(7)
