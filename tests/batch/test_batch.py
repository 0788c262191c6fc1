"""`impasto generate --requests`: what its rows make, how a table is checked, and what happens when one fails."""

import errno
import json
import os
import weakref
from pathlib import Path

import av
import diffusers
import pytest
from batches import BATCH, CROSS, RING, SQUARE, assert_complete, files, is_stock, manifest, pixels, table
from PIL import Image
from safetensors.torch import load_file

from impasto import Engine
from impasto.batch.runner import BatchRunner
from impasto.engine import processor
from impasto.engine.job import Job
from impasto.errors import GenerationError
from impasto.models.lora.adapters import MAX_LOADED, Adapters

import lora_files
import tiny
from helpers import ROOT, close, error_line, stock, stock_pipeline
from tiny import conditioned, controls


@pytest.fixture
def engines(monkeypatch):
    """Return a list of the engines that commands load. Each has the `last_stats` that it closed with."""
    loaded, load, close = [], Engine.__init__, Engine.close
    monkeypatch.setattr(Engine, "__init__", lambda self, *args: load(self, *args) or loaded.append(self))
    monkeypatch.setattr(Engine, "close", lambda self: setattr(self, "last_stats", self.stats()) or close(self))
    return loaded


def test_rows_equal_stock_with_the_flags_as_defaults(cli, engines):
    table(
        "Spring campaign;;;;;",
        "ID;Prompt;Seed;True CFG Scale;Num Outputs Per Prompt;Output File Name",
        f"A-1;{RING};;;;ring",
        f"A-2;{CROSS};7;4,5;2;shots\\cross.png",
        ";;;;;",
        f"A-3;{SQUARE};;;;",
    )
    Path("flags.yaml").write_text("seed: 3\nwidth: 32\n")
    run = cli(*BATCH, "--config", "flags.yaml", "--perf-dump-path", "perf.json")
    assert run.status == 0, run.err
    ring, cross, square = manifest()
    assert [(line["row"], line["notes"], line["seeds"]) for line in manifest()] == [
        (3, {"id": "A-1"}, [3]),
        (4, {"id": "A-2"}, [7, 8]),
        (6, {"id": "A-3"}, [3]),
    ]
    assert ring["files"] + cross["files"] == ["ring.png", "shots/cross_0.png", "shots/cross_1.png"]
    assert sorted(run.out.split()) == sorted(f"outputs/{name}" for name in files())
    assert is_stock("ring.png", RING, 3, width=32)
    assert is_stock("shots/cross_1.png", CROSS, 8, width=32, true_cfg_scale=4.5)
    assert is_stock(square["files"][0], SQUARE, 3, width=32)
    assert cross["request"].items() >= {"true_cfg_scale": 4.5, "width": 32, "height": 64}.items()
    assert max(engines[0].last_stats["batch_sizes"]) > 1
    dump = json.loads(Path("perf.json").read_text())
    assert (len(dump["denoise_steps_ms"]), dump["ranks"][0]["denoiser_calls"]) == (2, 4 * 2 * 2)


def test_rows_are_submitted_as_soon_as_the_engine_takes_more(cli, monkeypatch):
    in_flight, wait = [], BatchRunner._save_next
    monkeypatch.setattr(BatchRunner, "_save_next", lambda self: in_flight.append(len(self._in_flight)) or wait(self))
    monkeypatch.setattr(Job, "state", "running")  # as if the engine started each at once
    table("prompt,width,height", *[f"{RING},16,16"] * 20)
    assert cli(*BATCH, "--batching-max-size", 8).status == 0
    assert in_flight[0] == max(in_flight) == 16


def test_the_file_name_flag_gives_the_stem_and_the_format(cli):
    table("prompt,output_file_name,height", f"{RING},,60", f"{CROSS},cross")
    assert cli(*BATCH, "--output-file-path", "web/shot.webp").status == 0
    ring, cross = manifest("web")
    assert ring["files"] + cross["files"] == [f"shot_{ring['seeds'][0]}_{ring['id']}.webp", "cross.webp"]
    assert "height: 60 was asked for" in ring["warnings"][0] and not cross["warnings"]


def test_images_and_arguments_come_from_beside_the_table(cli, folder):
    table("image_path,strength,diffusers_kwargs.eta", "in.png,0.5,1", name="job/rows.csv")
    tiny.GRADIENT.save("job/in.png")
    model = folder("sd", "DDIMScheduler")
    assert cli("generate", model, "--requests", "job/rows.csv", "--prompt", "a", "--num-inference-steps", 4).out
    (line,) = manifest()
    pipe = stock_pipeline(model, diffusers.StableDiffusionImg2ImgPipeline)
    call = dict(prompt="a", image=tiny.GRADIENT, strength=0.5, eta=1, num_inference_steps=4)
    assert close(pixels(line["files"][0]), stock(pipe, line["seeds"][0], **call))


def test_a_video_with_audio_has_two_files_and_a_lost_one_is_made_alone(cli, folder):
    call = tiny.call_of("ltx2", 2)
    command = ["generate", folder("ltx2"), "--requests", "rows.csv", "--diffusers-kwargs", json.dumps(call)]
    table("seed,output_file_name", "1,a.gif", "2,a.wav")
    assert "row 3: output_file_name: a.wav is also a file of row 2" in error_line(cli(*command))
    table("seed,output_file_name", "1,a.gif", "2,b")
    assert cli(*command).status == 0
    assert [line["files"] for line in manifest()] == [["a.gif", "a.wav"], ["b.mp4"]]
    with av.open("outputs/b.mp4") as video:
        assert (len(list(video.decode(video=0))), len(video.streams.audio)) == (9, 1)
    before, audio = files(), Path("outputs/a.wav").read_bytes()
    os.remove("outputs/a.wav")
    assert cli(*command).status == 0
    assert files() | {"a.wav": before["a.wav"]} == before
    assert len(Path("outputs/a.wav").read_bytes()) == len(audio)


def test_rows_give_each_controlnet_and_ip_adapter_its_image(cli, folder):
    nets = [controls.save_controlnet("sd", Path(f"net{seed}"), seed) for seed in (1, 2)]
    adapter = controls.save_ip_adapter("sd", Path("adapter"))
    controls.EDGES.save("the edges.png")
    tiny.GRADIENT.save("depth.png")
    table(
        "Control Image Path;Controlnet Conditioning Scale;IP Adapter Image Path;diffusers_kwargs.guess_mode",
        "the edges.png, depth.png;0,8 0,5;depth.png;FALSCH",
    )
    call = dict(prompt="a fox", height=64, width=64, num_inference_steps=2)
    flags = ["--controlnet-path", *nets, "--ip-adapter-path", adapter, "--diffusers-kwargs", json.dumps(call)]
    assert cli("generate", folder("sd"), "--requests", "rows.csv", "--seed", 1, *flags).status == 0
    theirs = [controls.controlnet("sd", seed) for seed in (1, 2)]
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pretrained(folder("sd"), controlnet=theirs)
    call |= dict(image=[controls.EDGES, tiny.GRADIENT], controlnet_conditioning_scale=[0.8, 0.5])
    expected = stock(controls.load_ip_adapter(pipe, adapter), 1, **call, ip_adapter_image=tiny.GRADIENT)
    assert close(pixels(manifest()[0]["files"][0]), expected)


def test_rows_have_their_own_videos_and_a_changed_one_runs_again(cli, tmp_path):
    conditioned.save_video("my clip.mov", conditioned.frames(9))
    conditioned.save_video("long.mov", conditioned.frames(13))
    table("prompt,video_path", "a fox,my clip.mov", "an owl,long.mov")
    command = ["generate", conditioned.build("wan-v2v", tmp_path / "model"), "--requests", "rows.csv"]
    command += ["--num-inference-steps", 2, "--max-sequence-length", 32, "--height", 32, "--width", 32]
    assert cli(*command).status == 0
    conditioned.save_video("my clip.mov", conditioned.frames(5))
    assert len(cli(*command).out.split()) == 1
    made = []
    for line in manifest():
        with av.open(f"outputs/{line['files'][0]}") as video:
            made.append((line["status"], len(list(video.decode(video=0)))))
    assert made == [("done", 5), ("done", 13), ("stale", 9)]


def test_one_batchs_latents_are_the_next_ones_input(cli):
    table("prompt,seed,diffusers_kwargs.output_type,output_file_name", f"{RING},1,latent,a", f"{RING},1,,b")
    assert cli(*BATCH, "--perf-dump-path", "perf.json").status == 0
    assert [line["files"] for line in manifest()] == [["a.safetensors"], ["b.png"]]
    table("prompt,seed,diffusers_kwargs.latents", f"{CROSS},1,outputs/a.safetensors")
    assert cli(*BATCH, "--output-path", "next").status == 0
    (latents,) = load_file("outputs/a.safetensors").values()
    assert is_stock(manifest("next")[0]["files"][0], CROSS, 1, "next", latents=latents)


def test_a_terminal_gets_a_bar_with_one_estimate_after_each_output(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    table("prompt", RING, CROSS, SQUARE)
    shown = cli(*BATCH).err
    assert all(f"Generating ({done} of 3 rows done)" in shown for done in (1, 2, 3)) and "left" not in shown


def test_an_audio_model_writes_audio(cli, folder):
    table("prompt,audio_length,output_file_name", "rain,0.5,", "wind,1,wind.flac")
    assert cli("generate", folder("stableaudio"), "--requests", "rows.csv", "--num-inference-steps", 2).status == 0
    for line, (format, seconds) in zip(manifest(), [("wav", 0.5), ("flac", 1)], strict=True):
        with av.open(f"outputs/{line['files'][0]}") as audio:
            assert (audio.format.name, audio.duration / av.time_base) == (format, pytest.approx(seconds, abs=0.01))


def test_rows_have_their_own_loras_and_each_loads_once(cli, folder, monkeypatch):
    pipe = lora_files.fresh(folder("flux"), "flux")
    tensors = lora_files.DIFFUSERS.merge(pipe.transformer, "to_q")
    names = [lora_files.save(Path(f"{n}.safetensors"), tensors, n=str(n)).name for n in range(MAX_LOADED + 2)]
    table("lora_path,seed", *(f"{name},{seed}" for seed in (1, 2) for name in names), ",1")
    held, read = [], Adapters._read
    monkeypatch.setattr(Adapters, "_read", lambda self, *a, **k: held.append(len(self._loaded)) or read(self, *a, **k))
    planned = []
    monkeypatch.setattr(processor, "apply_auto_offload", lambda *args: planned.extend(args[4]))
    call = lora_files.short_call("flux") | dict(height=32, width=32)
    assert cli("generate", folder("flux"), "--requests", "rows.csv", "--diffusers-kwargs", json.dumps(call)).status == 0
    assert (len(held), max(held), len(planned)) == (len(names), MAX_LOADED, MAX_LOADED)
    *_, adapted, plain = (pixels(line["files"][0]) for line in manifest())
    assert lora_files.decibels(adapted, stock(pipe, 2, **call)) > 60
    assert close(plain, stock(stock_pipeline(folder("flux")), 1, **call))
    assert not close(plain, stock(pipe, 1, **call))


def test_a_plan_is_a_default_that_a_row_can_turn_off(cli):
    plan = ROOT / "tests/promises/stored/plan-v3.json"
    table("prompt,speedup,output_file_name", f"{RING},,fast", f"{RING},1,full")
    flags = ["--num-inference-steps", 12, "--seed", 1, "--true-cfg-scale", 3, "--max-sequence-length", 8]
    flags += ["--height", 64, "--width", 64, "--negative-prompt", "", "--cache-plan", plan]
    assert cli("generate", ROOT / "benchmarks/scenes-flux", "--requests", "rows.csv", *flags).status == 0
    assert [line["request"].get("cache_plan") for line in manifest()] == [str(plan), None]
    assert close(pixels("fast.png"), pixels(plan.with_suffix(".png")))
    assert not close(pixels("full.png"), pixels("fast.png"))


def test_every_bad_row_is_reported_before_weights_load(cli, no_weights):
    Path("text.png").write_text("no image")
    Path("outputs").mkdir()
    Path("outputs/mine.png").write_text("the user's")
    Path("outputs/link").symlink_to(Path.cwd())
    causes = {
        "a,wide": "width: should be a valid integer",
        "a,,,,9": "num_frames: FluxPipeline does not take it",
        "a,,nowhere.png": "image_path: cannot read",
        "a,,text.png": "text.png is not an image",
        ",64": "prompt",
        "a,,,../a.png": "../a.png leads out of the output folder",
        "a,,,/a.png": "/a.png leads out",
        "a,,,C:\\a.png": "leads out",
        "a,,,link/a.png": "is a link that leads out",
        "a,,,mine.png/a.png": "is not a folder",
        "a,,,.impasto/a.png": "cannot name an output",
        f"a,,,{'x' * 250}": "is over the limit of 240 bytes",
        "a,,,a.mp4": "cannot save image as a.mp4",
        "a,,,mine": "outputs/mine.png exists, and this batch did not make it",
        "b,,,GOOD.png": "GOOD.png is also a file of row 2",
        "a,,,,,,": "it has 7 cells",
    }
    table("prompt,width,image_path,output_file_name,num_frames", "a,,,good", *causes)
    run = cli(*BATCH)
    *lines, last = run.err.splitlines()
    assert (run.status, len(lines)) == (2, len(causes)), run.err
    for number, (line, cause) in enumerate(zip(lines, causes.values(), strict=True), 3):
        assert f"rows.csv, row {number}: " in line and cause in line
    assert "rows.csv has 16 bad rows" in last
    assert {*os.listdir("outputs")} == {"mine.png", "link", ".impasto"}


def test_the_errors_of_a_long_table_are_grouped_and_bounded(cli, no_weights):
    table("prompt,width", *["a,0"] * 1000, *(f"a,w{n}" for n in range(100)))
    first, *others, last = cli(*BATCH).err.splitlines()
    assert "rows 2, 3, 4, 5, 6 and 995 more: width: should be greater" in first
    assert len(others) == 19 and "1,100 bad rows, of which 1,019 are listed" in last


def test_the_check_decodes_an_input_once_and_keeps_none(cli, no_weights, monkeypatch):
    decoded, admit = [], processor.RequestProcessor.admit

    def watched(self, values):
        assert not any(image() for image in decoded)
        call = admit(self, values)
        decoded.append(weakref.ref(call.arguments["image"]))
        return call

    monkeypatch.setattr(processor.RequestProcessor, "admit", watched)
    for n in range(3):
        Image.new("RGB", (64, 64), n).save(f"{n}.png")
    table("prompt,seed,image_path", *(f"fox {n},{n},{n % 3}.png" for n in range(300)), "a,-1")
    assert "row 302: seed" in error_line(cli(*BATCH))
    assert len(decoded) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-path", "rows.csv"], "--prompt-path: cannot be given with --requests"),
        (["--prompt", "a", "b"], "--prompt: is the default for rows"),
        (["--width", "wide"], "--width: should be a valid integer"),
        (["--cache-plan", "pipe"], "--cache-plan: is a pipe"),
        (["--no-save-output"], "--save-output: cannot be off"),
        (["--output-file-name", "a.mp4"], "row 2: output_file_name: cannot save image as a.mp4"),
        (["--perf-dump-path", "outputs/manifest.jsonl"], "--perf-dump-path: is the batch's own file"),
        (["--requests", "nowhere.csv"], "--requests: cannot read nowhere.csv"),
        (["--output-path", "rows.csv"], "cannot write rows.csv"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, cli, no_weights):
    table("prompt", RING)
    os.mkfifo("pipe")
    assert message in error_line(cli(*BATCH, *flags))


def test_loading_is_for_the_largest_row_and_warms_up_with_the_most_common(cli, folder, monkeypatch):
    seen = []

    def stop(checkpoint, size, *others):
        seen.append((size.get("height"), checkpoint.options.warmup_request["height"]))
        raise GenerationError("stopped")

    monkeypatch.setattr(processor, "apply_auto_offload", stop)
    command = ["generate", folder("flux"), "--requests", "rows.csv", "--enable-torch-compile"]
    for last in ("c,,", "c,128,128"):  # the default size is larger than any other
        table("prompt,height,width", "a,96,96", "a,32,32", "b,32,32", last)
        assert "stopped" in cli(*command).err
    assert seen == [(None, 32), (128, 32)]


def test_a_failed_row_stops_no_other_and_is_alone_tried_again(cli):
    table("prompt,height", f"{RING},", f"{CROSS},1", f"{SQUARE},")
    for _ in range(2):
        run = cli(*BATCH)
        assert run.status == 1
        assert "row 3 failed: FluxPipeline failed" in run.err and "1 of 3 rows failed" in run.err
        assert [(line["status"], bool(line["error"])) for line in manifest()] == [
            ("done", False),
            ("failed", True),
            ("done", False),
        ]
    assert "2 done already, and 1 to run" in run.err and not run.out
    table("prompt,height", f"{RING},", f"{CROSS},32", f"{SQUARE},")
    assert len(cli(*BATCH).out.split()) == 1
    assert_complete([1, 1, 1])


def test_an_arguments_wrong_type_is_found_by_the_check_and_its_wrong_value_by_the_run(cli, folder):
    command = ["generate", folder("sd"), "--requests", "rows.csv", "--prompt", "a", "--num-inference-steps", 2]
    command += ["--controlnet-path", controls.save_controlnet("sd", Path("net"))]
    controls.EDGES.save("e.png")
    table("control_image_path,diffusers_kwargs.guess_mode,diffusers_kwargs.eta", "e.png,no", "e.png,,high")
    err = cli(*command).err
    assert "row 2: diffusers_kwargs: guess_mode should be true or false, not 'no'" in err
    assert "row 3: diffusers_kwargs: eta should be a number, not 'high'" in err
    table("diffusers_kwargs.clip_skip", "99")
    assert cli(*command).status == 1 and "clip_skip given" in manifest()[0]["error"]


def test_files_that_change_during_the_run_fail_only_their_rows(cli, monkeypatch):
    def meddle(self, *args):
        os.remove("in.png")
        Path("outputs/b.png").write_text("the user's")
        load(self, *args)

    load = Engine.__init__
    monkeypatch.setattr(Engine, "__init__", meddle)
    tiny.GRADIENT.save("in.png")
    table("prompt,image_path,output_file_name", "a,in.png,a", "b,,b", "c,,c")
    assert cli(*BATCH).status == 1
    a, b, c = manifest()
    assert "cannot read" in a["error"] and "b.png exists" in b["error"] and c["status"] == "done"
    assert {*files()} == {"b.png", "c.png"} and Path("outputs/b.png").read_text() == "the user's"


def test_a_full_disk_stops_the_batch_at_once(cli, monkeypatch):
    def save(self, *args, **kwargs):
        if len(files()) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, *args, **kwargs)

    real = Image.Image.save
    table("prompt,width,height", *[f"{RING},16,16"] * 12)
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", save)
        run = cli(*BATCH)
    assert run.status == 1 and "No space left" in run.err and "Stopped with 2 of 12 rows done" in run.err
    assert [line["status"] for line in manifest()] == ["done"] * 2
    assert len(cli(*BATCH).out.split()) == 10
    assert_complete([1] * 12)


def test_a_lost_rank_stops_the_batch_at_once(cli, engines, monkeypatch):
    def save(self, *args, **kwargs):
        engines[0]._core.fail_all(GenerationError("rank 1 was lost"))  # as the group of ranks does
        real(self, *args, **kwargs)

    real = Image.Image.save
    monkeypatch.setattr(Image.Image, "save", save)
    table("prompt", *[RING] * 200)
    run = cli(*BATCH)
    assert run.status == 1 and run.err.endswith("rank 1 was lost\n")
    assert {line["status"] for line in manifest()} == {"done"}


@pytest.mark.gpu
def test_a_broken_device_stops_the_batch_at_once(cli, simulated_gpu, monkeypatch):
    def save(self, *args, **kwargs):
        simulated_gpu.broken = True
        real(self, *args, **kwargs)

    real = Image.Image.save
    monkeypatch.setattr(Image.Image, "save", save)
    table("prompt", *[RING] * 200)
    run = cli(*BATCH, "--device", "cuda")
    assert run.status == 1 and "has failed" in run.err.splitlines()[-1]
    assert {line["status"] for line in manifest()} == {"done"}
