"""A secret is hidden also where another value quotes it."""

import contextlib
import json
import logging
import pickle
import tempfile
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
