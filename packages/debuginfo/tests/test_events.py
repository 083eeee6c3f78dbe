"""`report` on the stored events of a real job, whose rank 1 hung once."""

import json
from pathlib import Path

import pytest

from packages.debuginfo.tests.helper import command, process, status, write_view

STORED = Path(__file__).with_name("data") / "events.jsonl"


def test_events_of_format_1_still_open():
    found = json.loads(command("report", STORED, "--json").stdout)
    assert (found["outcome"], found["attempts"], found["problems"]) == ("finished", 2, [])
    (incident,) = found["incidents"]
    assert (incident["event"], incident["outcome"]) == ("stall", "restarted")
    assert [(s["rank"], s["cause"]) for s in incident["suspects"]] == [(1, "own-code")]
    assert found["seconds"]["hung"] == pytest.approx(1798790145.988 - 1798790142.961, abs=0.002)
    assert "rank 1 on node0" in command("report", STORED).stdout


def test_a_torn_line_is_reported_and_the_rest_is_shown(tmp_path):
    (tmp_path / "events.jsonl").write_text(STORED.read_text()[:-20])
    found = json.loads(command("report", tmp_path, "--json").stdout)
    assert (found["outcome"], len(found["incidents"])) == ("unfinished", 1)
    assert "events.jsonl:5: not an event" in found["problems"][0]


def test_events_of_a_newer_format_are_refused(tmp_path):
    (tmp_path / "events.jsonl").write_text(STORED.read_text().replace('"format": 1', '"format": 2'))
    done = command("report", tmp_path)
    assert (done.exit_code, done.stdout) == (2, "")
    assert "expected format 1, found 2; upgrade" in done.stderr


def test_status_gives_the_launchers_verdict_on_workers_that_it_has_since_stopped(tmp_path):
    stopped = {"state": "terminated", "attempt": 0, "changed": 1000}
    ranks = [process(0, 2, **stopped), process(1, 2, id="014935d05376", **stopped)]
    write_view(tmp_path / "view.json", ranks)
    assert status(tmp_path)["verdict"] == "terminated"
    (tmp_path / "events.jsonl").write_text(STORED.read_text())
    view = status(tmp_path)
    assert view["verdict"] == "stalled"
    assert [(s["rank"], s["cause"]) for s in view["suspects"]] == [(1, "own-code")]
