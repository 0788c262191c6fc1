"""Helpers for the tests of `impasto generate --requests`."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from impasto.models.demo import FOLDER

from helpers import GENERATE, STANDARD_CALL, close, stock, stock_pipeline

RING, CROSS, SQUARE = "a large red ring on sand", "a small blue cross on grass", "a large white square on water"
BATCH = [*GENERATE, "--requests", "rows.csv"]


def table(*lines, name="rows.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")


def manifest(folder="outputs"):
    return [json.loads(line) for line in Path(folder, "manifest.jsonl").read_text().splitlines()]


def files(folder="outputs"):
    """Return every file but the batch's own records, with what tells whether it was written again."""
    own = ("manifest.jsonl", ".impasto/journal.jsonl", ".impasto/lock")
    found = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: (path.stat().st_ino, path.stat().st_mtime_ns) for name, path in found.items() if name not in own}


def pixels(name, folder="outputs"):
    with Image.open(Path(folder, name)) as image:
        return [np.asarray(image)]


def is_stock(name, prompt, seed, folder="outputs", **call):
    """Return whether a file holds what stock diffusers makes with the demo."""
    call = STANDARD_CALL | dict(prompt=prompt, num_inference_steps=2) | call
    return close(pixels(name, folder), stock(stock_pipeline(FOLDER), seed, **call))


def assert_complete(outputs, folder="outputs"):
    """Assert that each row has one line and its number of `outputs`, and that the folder holds nothing else."""
    lines = manifest(folder)
    assert [(line["status"], len(line["files"])) for line in lines] == [("done", count) for count in outputs]
    assert [line["row"] for line in lines] == list(range(2, 2 + len(outputs)))
    assert sorted(files(folder)) == sorted(file for line in lines for file in line["files"])
    for line in lines:
        for file, seed in zip(line["files"], line["seeds"], strict=True):
            with Image.open(Path(folder, file)) as image:
                image.load()
                record = json.loads(image.info["impasto"])
            assert (record["prompt"], record["seed"]) == (line["request"]["prompt"], seed)
