"""benchmarks/gpu_report.py keeps each piece's result, resumes, and judges the targets."""

import json
import runpy
import time
from math import nan
from types import SimpleNamespace

import diffusers
import psutil
import pytest
import transformers

from helpers import ROOT
from serving import has_ended, wait_for

SETTING = dict(machine="a GPU", source="one", full_size=True)
# It ignores SIGINT, and its child would outlive it.
HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid, flush=True)
time.sleep(300)
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "src")  # so that the script's own change of the path is undone
    names = runpy.run_path(str(ROOT / "benchmarks/gpu_report.py"))
    names["run_piece"].__globals__["GRACE_SECONDS"] = 0.1
    return SimpleNamespace(**names)


def test_pieces_go_on_after_a_failure_and_resume_where_they_stopped(script, tmp_path):
    ran = tmp_path / "ran"

    def piece(name, code="", seconds=60):
        return script.Piece(["-c", f"print({name!r}, file=open({str(ran)!r}, 'a'), flush=True)\n{code}"], seconds)

    def run(*named, **more):
        script.run_report(pieces, named, tmp_path, SETTING, **more)
        return json.loads((tmp_path / "report.json").read_text())

    pieces = dict(a=piece("a", "exit('no kernel')"), b=piece("b", HANGS, 2), c=piece("c", seconds=500), d=piece("d"))
    first = run(deadline=time.monotonic() + 400)
    assert {name: result["status"] for name, result in first.items()} == {"a": "failed", "b": "timed out"}
    assert (first["a"]["log"], first["a"]["machine"]) == ("no kernel\n", "a GPU")
    pid = int(first["b"]["log"])
    wait_for(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), "the piece's child to be killed")
    assert "| c | not run |" in (tmp_path / "report.md").read_text()
    assert [run()[name]["status"] for name in "cd"] == ["passed", "passed"] and run("a").keys() == pieces.keys()
    assert ran.read_text().split() == list("abcda")
    assert "| d | passed, on other source code |" in "".join(script.summary(pieces, run(), SETTING | {"source": "two"}))


@pytest.mark.parametrize(
    ("speed", "error", "full_size", "verdict"),
    [(1.7, 0.1, True, "met"), (1.69, 0.1, True, "MISSED"), (2, nan, True, "MISSED"), (2, 0.1, False, "not judged")],
)
def test_a_target_is_met_only_by_flux_on_a_gpu(speed, error, full_size, verdict, script, tmp_path):
    ratios = dict(median=speed, min=1, max=3)
    figures = json.dumps({script.INT8: dict(step_speedup=ratios, request_speedup=ratios, error=error)})
    piece = script.Piece(["-c", f"import sys; open(sys.argv[2], 'w').write({figures!r})"], 60, has_figures=True)
    script.run_report({"flux-8bit": piece}, [], tmp_path, SETTING | {"full_size": full_size})
    rows = [line.split(" | ") for line in (tmp_path / "report.md").read_text().splitlines() if "| Impasto, " in line]
    assert [row[1] for row in rows[:3]] == ["1.35x", "1.7x", "1.7x"]
    assert [row[-1].strip(" |").partition(",")[0] for row in rows[:3]] == ["not measured", "not measured", verdict]


def test_every_piece_fits_in_ten_minutes_and_every_contender_is_in_one(script, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for library in (diffusers, transformers):  # large.py would silence them for later tests
        monkeypatch.setattr(library.utils.logging, "set_verbosity_error", lambda: None)
    contenders = runpy.run_path(str(ROOT / "benchmarks/large.py"))["CONTENDERS"]
    pieces = script.pieces_for("cuda", tiny=False)
    assert max(piece.seconds for piece in pieces.values()) < 570
    asked = [piece.arguments[piece.arguments.index("--only") + 1 :] for piece in pieces.values() if piece.has_figures]
    assert {name for names in asked for name in names} == contenders.keys() - {"stock diffusers"}
    assert all(contender in pieces[name].arguments for name, contender, _ in script.TARGETS)
