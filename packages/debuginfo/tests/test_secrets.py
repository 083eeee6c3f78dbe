"""A secret is hidden also where another value quotes it."""

import contextlib
import io
import json
import logging
import pickle
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    InferenceContext,
    Key,
    LogFilter,
    annotate_profiler,
    bind,
    current,
    export,
    record,
    scope,
)

TOKEN = Key("secrets.token", object, secret=True)


@dataclass
class Login:
    user: str
    password: str


def everything_written(folder):
    line = logging.makeLogRecord({"msg": "calling %s", "args": (current().get("url"),)})
    LogFilter().filter(line)
    with pytest.raises(KeyError) as caught, scope(failing=True):
        raise KeyError
    elsewhere = pickle.loads(pickle.dumps(bind(export)))()
    texts = [export(), elsewhere, current(), vars(line), line.getMessage(), caught.value.__notes__]
    return repr(texts) + "".join(path.read_text("latin-1") for path in Path(folder).iterdir())


QUOTES = [
    lambda secret: f"https://data.invalid/?{urlencode({'token': secret})}",
    lambda secret: json.dumps({"token": secret}),
    lambda secret: {"headers": [f"Bearer {secret}"]},
    lambda secret: f"Bearer {secret}".encode(),
    lambda secret: Login("me", secret),
    lambda secret: Path("/keys", secret),
]


@given(
    tail=st.text("a +&'\"\\é\n", max_size=4),
    quote=st.sampled_from(QUOTES),
    padding=st.sampled_from([0, 25, 55, 90, 165, 190]),
    order=st.sampled_from(["inside", "outside", "together", "shadowed", "ended", "deep"]),
)
def test_no_output_shows_a_quoted_secret(tail, quote, padding, order):
    secret = f"hunter{tail}x2"
    token, url = TOKEN.scope(secret), scope(url=quote("." * padding + secret))
    with tempfile.TemporaryDirectory() as folder, record(folder), contextlib.ExitStack() as stack:
        scopes = {
            "inside": [token, url],
            "outside": [url, token],
            "together": [scope(**token._values, **url._values)],
            "shadowed": [token, TOKEN.scope("another"), url],
            "ended": [url],
            "deep": [token, url, TOKEN.scope("another"), *(scope(level=n) for n in range(150))],
        }
        for each in scopes[order]:
            stack.enter_context(each)
        if order == "ended":
            with token:
                pass
        assert "hunt" not in everything_written(folder)


@pytest.mark.parametrize(
    "secret", [b"hunter2", {"user": "me", "key": "hunter2"}, Login("me", "hunter2")], ids=repr
)
def test_the_parts_of_a_secret_are_hidden_and_the_rest_is_kept(secret):
    with TOKEN.scope(secret), scope(url="me:hunter2@host", step=2):
        assert export() == {TOKEN.name: "<secret>", "url": "me:<secret>@host", "step": 2}
        assert current()["url"] == "me:hunter2@host"


@pytest.mark.filterwarnings("ignore:.*Profiler:UserWarning")
def test_requests_traces_and_type_errors_do_not_show_it():
    with annotate_profiler(), TOKEN.scope("hunter2"), profile() as profiler:
        with INFERENCE_CONTEXT.scope(InferenceContext("for-hunter2")):
            pass
        with pytest.raises(TypeError) as caught:
            Key("secrets.port", int).scope("host:hunter2")
    names = " ".join(event.name for event in profiler.events())
    assert "for-<secret>" in names
    assert "hunter2" not in names + str(caught.value)


@pytest.fixture
def error(monkeypatch):
    """It was raised from one that quotes a secret, whose scope has ended."""
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    secret = "hunter2"
    try:
        with TOKEN.scope(secret):
            raise KeyError(secret)
    except KeyError as cause:
        wrapper = ExceptionGroup("requests", [RuntimeError(f"no user {cause}")])
        wrapper.exceptions[0].__cause__ = cause
    return wrapper


def test_the_traceback_of_an_uncaught_exception_does_not_show_it(error, capsys):
    def fail():
        raise error

    sys.excepthook(type(error), error, None)
    thread = threading.Thread(target=fail)
    thread.start()
    thread.join()
    printed = capsys.readouterr().err
    assert "hunter2" not in printed
    assert printed.count("RuntimeError: no user '<secret>'") == 2
    assert error.exceptions[0].__cause__.args == ("hunter2",)
    sys.excepthook(ValueError, ValueError("another"), None)
    assert capsys.readouterr().err == "ValueError: another\n"


def test_what_a_hook_prints_is_out_before_the_hook_ends(monkeypatch, capsys):
    secret, seen = "first-half\nsecond-half", []

    def hook(kind, error, traceback):
        for character in f"died of {error}\n":
            sys.stderr.write(character)
        seen.append(capsys.readouterr().err)  # All that `os._exit` would leave.
        print("bye", end="", file=sys.stderr, flush=True)
        seen.append(capsys.readouterr().err)

    monkeypatch.setattr(sys, "excepthook", hook)
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    with pytest.raises(OSError, match="half") as caught, TOKEN.scope(secret):
        raise OSError(secret)
    sys.excepthook(OSError, caught.value, None)
    assert seen == ["died of <secret>\n<secret>\n", "bye"]


def test_a_logged_traceback_does_not_show_it(error):
    log, handler = logging.Logger("secrets"), logging.StreamHandler(written := io.StringIO())
    handler.addFilter(LogFilter())
    log.addHandler(handler)
    log.error("failed: %s", error.exceptions[0], exc_info=error)
    assert "hunter2" not in written.getvalue()
    assert "KeyError: '<secret>'" in written.getvalue()


def test_a_pickled_exception_does_not_gain_it():
    with pytest.raises(KeyError) as caught, TOKEN.scope("hunter2"):
        raise KeyError
    data = pickle.dumps(caught.value)
    assert b"hunter2" not in data
    assert pickle.loads(data).__notes__ == ["debuginfo: secrets.token=<secret>"]
