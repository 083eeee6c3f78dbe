import io
import json
import logging
import logging.handlers
import queue

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from rich.text import Text
from torch.profiler import profile, schedule

from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    InferenceContext,
    Key,
    LogFilter,
    annotate_profiler,
    current,
    export,
    scope,
    span_processor,
)

TOKEN = Key("export.token", str, secret=True)


def logged(message):
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(message)s | %(debuginfo)s"))
    handler.addFilter(LogFilter())
    handler.handle(logging.makeLogRecord({"msg": message}))
    return stream.getvalue()


def test_log_lines_carry_the_values():
    assert logged("hi") == "hi | \n"
    with scope(step=3, phase="forward"), INFERENCE_CONTEXT.scope(InferenceContext("r1")):
        assert logged("hi") == "hi | step=3 phase=forward inference_context.request_id=r1\n"


def test_a_queued_record_keeps_the_values_of_the_thread_that_logged():
    records = queue.Queue()
    handler = logging.handlers.QueueHandler(records)
    handler.addFilter(LogFilter())
    with scope(step=3):
        handler.handle(logging.makeLogRecord({"msg": "hi"}))
    record = records.get()
    LogFilter().filter(record)
    assert record.debuginfo_values == {"step": 3}


def test_values_cannot_forge_lines_pairs_or_markup():
    evil = "a\nERROR \x1b[2J\x9b\u202e admin=yes [bold]x[/bold] [/nothing]"
    with scope(**{"user": evil, "na\rme": [evil]}):
        line = logged("hi").removesuffix("\n")
        assert all(str(part).isprintable() for pair in export().items() for part in pair)
    assert line.isprintable()
    assert "user='a\\nERROR" in line
    assert Text.from_markup(line).spans == []


def test_large_values_are_cut_visibly_and_tensors_are_not_dumped():
    with scope(text="x" * 10**6, tensor=torch.zeros(100, 3), many=list(range(10**5))):
        values = export()
    assert values["text"].endswith("x...(cut from 1000000 characters)")
    assert values["tensor"] == "tensor(shape=(100, 3), device=cpu)"
    assert values["many"] == "[0, 1, 2, 3, 4, 5, ...]"


def test_a_secret_is_readable_and_never_shown():
    with pytest.raises(KeyError) as caught, scope(**{"export.token": "hunter2"}):  # noqa: PT012
        assert TOKEN.get() == current()["export.token"] == "hunter2"
        texts = [logged("hi"), repr(export()), repr(current())]
        raise KeyError
    assert all("<secret>" in t and "hunter2" not in t for t in texts + caught.value.__notes__)
    with pytest.raises(TypeError, match=r"found bytes;"):
        TOKEN.scope(b"hunter2")
    assert Key("export.token", str).secret


def test_spans_of_the_real_sdk_carry_the_values():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(span_processor())
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with scope(step=3, nothing=None), TOKEN.scope("hunter2"):
        provider.get_tracer("test").start_span("work").end()
    assert provider.force_flush()
    provider.shutdown()
    (span,) = exporter.get_finished_spans()
    assert dict(span.attributes) == {"debuginfo.step": 3, "debuginfo.export.token": "<secret>"}


@pytest.mark.filterwarnings("ignore:.*Profiler:UserWarning")
def test_profiler_traces_show_scopes_around_their_operators(tmp_path):
    with annotate_profiler(), scope(epoch=1), profile() as profiler:
        scope(note='say "hi"\\')(TOKEN.scope("hunter2")(torch.sin))(torch.ones(2))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    text = (tmp_path / "trace.json").read_text()
    events = {event["name"]: event for event in json.loads(text)["traceEvents"]}
    outer, sin = events["epoch=1 note='say 'hi'//' export.token=<secret>"], events["aten::sin"]
    assert outer["ts"] <= sin["ts"] <= outer["ts"] + outer["dur"]
    assert "epoch=1" in events
    assert "hunter2" not in text


@pytest.mark.filterwarnings("ignore:.*Profiler:UserWarning")
def test_a_scope_may_span_profiler_sessions():
    names = []

    def keep(profiler):
        names.append({event.name for event in profiler.events()})

    plan = schedule(wait=0, warmup=1, active=1)
    with annotate_profiler(), profile(schedule=plan, on_trace_ready=keep) as profiler:
        for step in range(4):
            with scope(step=step), scope(phase="train"):
                profiler.step()
    assert "step=1 phase=train" in names[0]
    assert "step=3 phase=train" in names[1]
