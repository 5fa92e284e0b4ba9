"""Progress lines in a log, and JSON on a clean stdout."""

import json
from types import SimpleNamespace

from ct2.console import print_message, print_table, reserve_stdout, track_progress


def test_a_progress_line_gives_the_rate_the_time_left_and_the_failures(capsys, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("ct2.console.time", clock)
    with track_progress("infer", 10_000, done=1000) as advance:
        for clock.now, count, failed in (10, 20, 2), (25, 30, 1), (30, 1, 0), (90, 8949, 0):
            advance(count, failed=failed)
    assert capsys.readouterr().out.splitlines() == [
        "infer 1,050/10,000, 2/s, 1:14:35 left, 3 failed",
        "infer 10,000/10,000, 100/s, 3 failed",
    ]


def test_reserved_stdout_holds_only_json(capsys):
    with reserve_stdout() as print_json, track_progress("score", 1) as advance:
        print_message("message")
        print_table(["header"], [["cell"]])
        advance(1, "note")
        print_json({"version": 1})
    output = capsys.readouterr()
    assert json.loads(output.out) == {"version": 1}
    assert all(word in output.err for word in ("message", "cell", "score 1/1", "note"))
