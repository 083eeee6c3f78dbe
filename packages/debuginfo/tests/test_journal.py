"""What the record's lanes show of the scopes."""

import contextlib
import sys
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from packages.debuginfo.tests.helper import status, wait_until
from torchkeel.debuginfo import current, install, record, scope


def only(folder):
    (process,) = status(folder)["processes"]
    return process


def test_nesting_takes_a_linear_number_of_calls(tmp_path):
    def calls(depth):
        events = []
        with contextlib.ExitStack() as stack:
            sys.setprofile(lambda *_: events.append(None))
            for level in range(depth):
                stack.enter_context(scope(**{f"name{level}": level}))
            sys.setprofile(None)
            assert len(current()) == depth
        return len(events)

    with record(tmp_path):
        assert calls(4000) < 20 * calls(400)


@settings(max_examples=15)
@given(st.integers(1, 300), st.integers(1, 400), st.integers(0, 90))
def test_a_lane_shows_the_innermost_value_or_counts_it_as_cut(tmp_path_factory, names, depth, size):
    folder = tmp_path_factory.mktemp("lane")
    with record(folder), contextlib.ExitStack() as stack:
        for level in range(depth):
            stack.enter_context(scope(**{f"n{level % names}": f"{level}:" + "x" * size}))
        found, expected = only(folder)["scopes"], current()
    cut = int(found.pop("...", "0").split()[0])
    assert found
    assert all(text[:50] == expected[name][:50] for name, text in found.items())
    assert len(found) + cut >= len(expected)


def test_a_workers_lane_forgets_the_request_that_started_it(tmp_path):
    def lanes():
        return [thread["scopes"] for thread in only(tmp_path)["threads"]]

    done = threading.Event()
    worker = threading.Thread(target=scope(worker=1)(done.wait), args=(60,))
    with record(tmp_path), install():
        with scope(request="a"):
            worker.start()
            wait_until(lambda: lanes() == [{"request": "a", "worker": 1}], "the worker")
        wait_until(lambda: lanes() == [{"worker": 1}], "the next heartbeat")
        done.set()
        worker.join()
