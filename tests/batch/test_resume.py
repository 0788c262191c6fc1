"""A batch resumes after a kill, an edit or a deletion, and never loses, repeats or overwrites a file."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from batches import BATCH, CROSS, RING, SQUARE, assert_complete, files, is_stock, manifest, table
from PIL import Image

from impasto.batch.identity import RowKeys

from helpers import error_line

SMALL = [*BATCH, "--width", 16, "--height", 16]


@pytest.fixture
def done(cli):
    """Run a table of a named row, a row with two outputs and two identical rows. Return its files."""
    table("id,prompt,num_outputs_per_prompt,output_file_name", f"a,{RING},,ring", f"b,{CROSS},2", "c,x", "d,x")
    assert cli(*SMALL).status == 0
    assert_complete([1, 2, 1, 1])
    return files()


def test_a_kill_at_any_write_leaves_what_resumes(cli, monkeypatch):
    """The folder is copied before and after each step that changes it, which is what a kill there would leave."""
    copies = {}

    def copy():
        state = frozenset((path, path.stat().st_size) for path in Path("outputs").rglob("*") if path.is_file())
        if state not in copies:
            copies[state] = shutil.copytree("outputs", f"killed/{len(copies)}")

    def watched(step):
        return lambda *args: (copy(), step(*args), copy())[1]

    table("prompt,num_outputs_per_prompt,output_file_name", f"{RING},2,ring", f"{CROSS},,")
    with monkeypatch.context() as patch:
        for name in ("fsync", "rename"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert cli(*SMALL).status == 0
    assert len(copies) > 10
    for folder in copies.values():
        kept = {name: stamp for name, stamp in files(folder).items() if not name.startswith(".impasto/")}
        run = cli(*SMALL, "--output-path", folder)
        assert (run.status, len(run.out.split())) == (0, 3 - len(kept)), run.err
        assert_complete([2, 1], folder)
        assert kept.items() <= files(folder).items()


@pytest.mark.parametrize("damage", ["none", "torn lines", "no manifest", "no hidden files", "moved"])
def test_a_finished_batch_loads_no_weights(damage, done, cli, request, monkeypatch):
    lines = manifest()
    if damage == "torn lines":
        os.truncate("outputs/manifest.jsonl", os.path.getsize("outputs/manifest.jsonl") - 100)
        with open("outputs/.impasto/journal.jsonl", "a") as journal:
            journal.write('{"vers')
    elif damage == "no manifest":
        os.remove("outputs/manifest.jsonl")
    elif damage == "no hidden files":
        shutil.rmtree("outputs/.impasto")
    elif damage == "moved":
        os.mkdir("elsewhere")
        for name in ("outputs", "rows.csv"):
            os.rename(name, f"elsewhere/{name}")
        monkeypatch.chdir("elsewhere")
    request.getfixturevalue("no_weights")
    run = cli(*SMALL, "--vae-tiling")
    assert (run.status, run.out) == (0, "") and "4 done already, and 0 to run" in run.err
    assert (files(), manifest()) == (done, lines)


def test_a_deleted_output_is_made_again_with_its_seed(done, cli):
    lines = manifest()
    lost = ["ring.png", lines[1]["files"][1]]
    for name in lost:
        os.remove(f"outputs/{name}")
    assert sorted(cli(*SMALL).out.split()) == sorted(f"outputs/{name}" for name in lost)
    assert manifest() == lines
    assert all(files()[name] == done[name] for name in done.keys() - lost)
    assert is_stock(lost[1], CROSS, lines[1]["seeds"][1], width=16, height=16)


def test_an_edited_table_keeps_each_finished_row_with_its_files(done, cli):
    before = {line["notes"]["id"]: line["files"] for line in manifest()}
    original = Path("rows.csv").read_text()
    table("Output File Name;Prompt;ID", ";x;e", ";x;d", f";{SQUARE};b", ";x;c", f"ring;{RING};renamed")
    run = cli(*SMALL)
    assert len(run.out.split()) == 2 and "no longer has 1 finished row" in run.err
    e, d, b, c, ring, stale = manifest()
    assert [line["row"] for line in manifest()] == [2, 3, 4, 5, 6, None]
    assert [line["files"] for line in (ring, stale, c, d)] == [before[id] for id in "abcd"]
    assert (stale["status"], ring["notes"]) == ("stale", {"id": "renamed"})
    assert files().keys() - done.keys() == {*e["files"], *b["files"]} and done.items() <= files().items()

    Path("rows.csv").write_text(original)
    assert "4 done already, and 0 to run" in cli(*SMALL).err
    assert [line["files"] for line in manifest()[:4]] == [*before.values()]


def test_a_corrected_row_neither_takes_nor_overwrites_its_old_file(cli):
    header = "prompt,image_path,output_file_name"
    Image.new("RGB", (16, 16), "red").save("in.png")
    table(header, f"{RING},in.png,a")
    assert cli(*SMALL).status == 0
    first = files()
    Image.new("RGB", (16, 16), "blue").save("in.png")
    assert "row 2: output_file_name: outputs/a.png was made from another request" in error_line(cli(*SMALL))
    assert files() == first

    os.remove("outputs/a.png")
    assert cli(*SMALL).out == "outputs/a.png\n"
    assert_complete([1])
    Image.new("RGB", (16, 16), "red").save("in.png")  # the first request again, whose file this no longer is
    assert "was made from another request" in error_line(cli(*SMALL))


def test_a_folder_of_frames_counts_by_its_contents(tmp_path):
    keys = []
    for name, contents in [("a", "1"), ("b", "1"), ("c", "2")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").write_text(contents)
        keys.append(RowKeys().of({"video_path": str(tmp_path / name)}, None))
    assert keys[0] == keys[1] != keys[2]


def test_other_flags_and_another_model_are_refused(done, cli, folder, request):
    lines = manifest()
    shutil.copytree(folder("demo"), "model")
    command = [*SMALL, "--model-path", "model", "--output-path", "second", "--seed", 1]
    assert cli(*command).status == 0
    shutil.copy(folder("flux") / "transformer/diffusion_pytorch_model.safetensors", "model/transformer")
    request.getfixturevalue("no_weights")
    assert "second holds a batch that was made with fingerprint" in error_line(cli(*command))
    for flags, change in [
        (["--num-inference-steps", 3], "num_inference_steps 2, not 3"),
        (["--seed", 1], "seed unset, not 1"),
        (["--output-file-name", "a.jpg"], 'output_file_name unset, not "a.jpg"'),
        (["--dit-precision", "bf16"], 'dit_precision unset, not "bf16"'),
        (["--model-path", "model"], 'model_path "demo", not "model"'),
    ]:
        assert f"--output-path: outputs holds a batch that was made with {change}" in error_line(cli(*SMALL, *flags))
    assert (files(), manifest()) == (done, lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "my own list"}', "line 1 of outputs/manifest.jsonl is not a line of a manifest"),
        ("my own notes", "is not a line of a manifest"),
        ('{"version": 1, "ro\n{"version": 1}\n', "line 1 of"),
        (json.dumps({"version": 99}), "has format version 99"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_left_alone(text, message, cli, no_weights):
    table("prompt", RING)
    os.mkdir("outputs")
    Path("outputs/manifest.jsonl").write_text(text)
    assert message in error_line(cli(*BATCH))
    assert Path("outputs/manifest.jsonl").read_text() == text


@pytest.mark.long
def test_real_processes_are_locked_out_stopped_and_resumed(cli):
    table("prompt,num_outputs_per_prompt", *[f"{RING},3", f"{CROSS},"] * 40)
    kept = {}
    for stop, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)]:
        command = [sys.executable, "-m", "impasto", *map(str, SMALL)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            assert all(process.stdout.readline() for _ in range(5))
            process.send_signal(signal.SIGSTOP)
            second = cli(*SMALL)
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            _, err = process.communicate()
        assert process.returncode == status, err
        assert "another command is writing a batch to outputs" in error_line(second)
        kept |= {name: stamp for name, stamp in files().items() if name not in kept and name[0] != "."}
    assert "The same command resumes" in err and files() == kept
    assert len(cli(*SMALL).out.split()) == 160 - len(kept)
    assert_complete([3, 1] * 40)
    assert kept.items() <= files().items()
