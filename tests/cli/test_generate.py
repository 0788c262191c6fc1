"""Tests of `impasto generate`: flags, config files, output files and errors."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from impasto.cli.main import _parser
from impasto.media.write import Video, write_image, write_mp4

import tiny
from helpers import GENERATE, PROMPT, QUICK, close, error_line
from web_site import web_site


def record_of(path):
    with Image.open(path) as image:
        return json.loads(image.info["impasto"])


def test_prompts_and_outputs_match_the_engine(cli, demo):
    prompts = [PROMPT, "a small blue square on grass"]
    run = cli(*GENERATE, "--prompt", *prompts, "--num_outputs_per_prompt=2", "--seed", 7, "--output-file-name", "x.png")
    assert run.out.split() == [f"outputs/x_{i}.png" for i in range(4)]
    assert "seeds 7 to 10" in run.err
    expected = demo.generate(prompt=prompts, num_outputs_per_prompt=2, seed=7, num_inference_steps=2)
    assert close([np.asarray(Image.open(path)) for path in run.out.split()], list(map(np.asarray, expected.images)))


def test_any_prompt_gives_a_safe_distinct_name(cli):
    prompts = ["../../etc/passwd", "", "CON", "猫" * 500, 'a\\b:*?"<>|\n.', "same", "same", "[bold]x[/]"]
    for _ in range(2):
        assert cli(*GENERATE, "--seed", 0, "--prompt", *prompts).status == 0
    assert os.listdir() == ["outputs"]
    names = os.listdir("outputs")
    assert len(names) == 16
    assert all(len(name.encode()) < 128 and not set(name) & set('\\/:*?"<>| \n') for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hieght", 64], "no flag --hieght; did you mean --height?"),
        (["--steps", 4], "no flag --steps; use --num-inference-steps"),
        (["--output", "a.png"], "no flag --output; use --output-file-path"),
        (["--size=64x64"], "no flag --size; use --width and --height"),
        (["--dtype", "int4"], "--dtype: should be 'fp32', 'fp16' or 'bf16'"),
        (["--vae-til"], "no flag --vae-til"),
        (["--width", "wide"], "--width: should be a valid integer"),
        (["--width", -32], "--width: should be greater than or equal to 1"),
        (["--guidance-scale", "nan"], "--guidance-scale: should be a finite number"),
        (["--seed"], "--seed: expected one argument"),
        (["--seed", 1, 2], "'2' belongs to no flag"),
        (["--dit-precision", "fp8"], "'fp32', 'fp16' or 'bf16'"),
        (["--device", "tpu"], "--device: should be auto"),
        (["--diffusers-kwargs", "{eta: 1}"], "is not valid JSON"),
        (["--diffusers-kwargs", "[1]"], "--diffusers-kwargs: should be a valid dictionary"),
        (["--num-frames", 9], "--num-frames: FluxPipeline does not take it"),
        (["--image-path", "nowhere.png"], "--image-path: cannot read nowhere.png"),
        (["--cache-plan", "nowhere.json"], "--cache-plan: cannot read nowhere.json"),
        (["--config", "nowhere.yaml"], "--config: cannot read nowhere.yaml"),
        (["--output-file-path", "a.bmp"], "end the name in"),
        (["--output-file-path", "a.mp4"], "cannot save image as a.mp4"),
        (["--output-file-path", "taken/a.png"], "cannot write taken/a.png"),
        (["--output-file-path", "a.png", "--output-path", "b"], "--output-file-path: is a whole path"),
        (["--output-file-name", "../a.png"], "--output-file-name: is a name with no folder"),
        (["--output-file-path", "."], "folder"),
        (["--output-file-path", "new/"], "folder"),
        (["--output-file-path", "..", "--num-outputs-per-prompt", 2], "folder"),
        (["--output-file-path", "p.png", "--perf-dump-path", "./p.png"], "--perf-dump-path: is the output's own file"),
        (["--config", "~nobody-at-all.yaml"], "--config: cannot read"),
        (["--cache-plan", "~nobody-at-all/p.json"], "--cache-plan: cannot read"),
        (["--perf-dump-path", "."], "which is a folder"),
        (["--model-path", "./nowhere"], "./nowhere is not a folder"),
        (["--model-path", "."], "has no model_index.json"),
        (["--warmup-request", '{"heigth": 8}'], "--warmup-request: heigth: no such option"),
    ],
)
def test_bad_input_is_one_line_before_any_weights_load(flags, message, cli, no_weights):
    Path("taken").touch()
    assert message in error_line(cli(*GENERATE, "--prompt", PROMPT, *flags))
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["taken"]


def test_a_missing_model_or_command(cli):
    assert "--model-path: is required" in error_line(cli("generate", "--prompt", "a"))
    assert "did you mean generate?" in error_line(cli("genrate"))


@pytest.mark.parametrize("damage", ["truncated", "nan"])
def test_damaged_weights_leave_no_file(damage, cli, folder):
    model = Path(shutil.copytree(folder("ddpm"), "model"))
    weights = model / "unet/diffusion_pytorch_model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[:-4000] + (b"\xff" * 4000 if damage == "nan" else b""))
    line = error_line(cli("generate", "--model-path", model, "--num-inference-steps", 2, "--device", "cpu"))
    assert ("NaN" if damage == "nan" else "cannot load the model") in line
    assert not os.listdir("outputs")


def test_a_failed_warm_up_fails_the_command(cli):
    assert "FluxPipeline failed" in error_line(cli(*GENERATE, "--prompt", PROMPT, "--warmup-request", '{"height": 1}'))
    assert not os.listdir("outputs")


def test_a_typed_flag_overrides_the_file_which_overrides_the_default(cli):
    config = {
        "model-path": "demo",
        "prompt_path": "gone.txt",
        "height": 32,
        "width": 32,
        "seed": 5,
        "save_output": False,
    }
    Path("c.json").write_text(json.dumps(config | {"num_inference_steps": 2}))
    assert cli("generate", "--config", "c.json", "--prompt", PROMPT).out == ""
    assert not Path("outputs").exists()
    run = cli("generate", "--height", 64, "--seed", 0, "--save-output", "--prompt", PROMPT, "--config", "c.json")
    request = record_of(run.out.strip())
    assert [request[key] for key in ("height", "width", "seed", "max_sequence_length")] == [64, 32, 0, 8]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["c.JSON", "c.Yml"])
def test_config_and_prompt_files_in_any_common_encoding(encoding, name, cli):
    newline = "\r" if encoding == "utf-8" else "\r\n"
    config = '\n{\n\t"prompt-path": "p.TXT"\n}\n' if name == "c.JSON" else "# mine\n\nprompt_path: p.TXT\n"
    Path(name).write_text(config, encoding, newline=newline)
    Path("p.TXT").write_text("\na café, at night  \n\n  \n猫", encoding, newline=newline)
    run = cli(*GENERATE, "--config", name)
    assert [record_of(path)["prompt"] for path in run.out.splitlines()] == ["a café, at night", "猫"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("c.yaml", b"hieght: 3", "did you mean height?"),
        ("c.yaml", b"- height", "not a map"),
        ("c.yaml", b"a: [", "not valid YAML"),
        ("c.yaml", b"num-frames: 1\nnum_frames: 2", "twice"),
        ("c.yaml", b"height: yes", "--height: must be a number"),
        ("c.yaml", b"prompt: caf\xe9", "save it as UTF-8"),
        ("c.json", b'{"height": 3,}', "not valid JSON"),
        ("c.png", b"no image", "cannot read c.png"),
        ("c.mp4", b"no video", "cannot read c.mp4"),
    ],
)
def test_a_bad_config(name, data, message, cli, no_weights):
    Path(name).write_bytes(data)
    assert message in error_line(cli(*GENERATE, "--config", name))


def test_a_png_reproduces_itself(cli):
    tiny.GRADIENT.save("in.png")
    flags = ["--num-inference-steps", 10, "--speedup", 2, "--image-path", "in.png", "--num-outputs-per-prompt", 2]
    flags += ["--batching-max-size", 1]
    cli(*GENERATE, "--prompt", "猫", PROMPT, *flags, "--output-file-path", "a.png")
    assert cli("generate", "--config", "a_3.png", "--device", "cpu", "--output-file-path", "b.png").status == 0
    assert Path("b.png").read_bytes() == Path("a_3.png").read_bytes()


def test_an_mp4_reproduces_itself(cli, folder):
    call = json.dumps(tiny.CALLS["ltx2"])
    common = ["generate", "--device", "cpu", "--output-file-path"]
    cli(*common, "a.mp4", "--model-path", folder("ltx2"), "--fps", 23.976, "--diffusers-kwargs", call)
    assert cli(*common, "b.mp4", "--config", "a.mp4").status == 0
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


def test_a_record_asks_again_for_an_input_that_came_from_memory(cli, demo, no_weights):
    demo.generate(image_path=tiny.GRADIENT, **QUICK).save("memory.png")
    assert "--image-path: came from memory" in error_line(cli("generate", "--config", "memory.png"))


def write_record(name, **record):
    record = {"model_path": "demo", **record}
    if name.endswith(".mp4"):
        write_mp4(Path(name), Video(np.zeros((1, 16, 16, 3), np.uint8), 1), None, record)
    else:
        write_image(Path(name), tiny.GRADIENT, record)
    return name


@pytest.mark.parametrize("file", ["edited.png", "edited.PNG", "edited.mp4"])
@pytest.mark.parametrize("command", ["generate", "tune", "info", "serve", "serve --graph diffusion"])
def test_a_record_cannot_run_code_or_choose_where_to_write(command, file, cli, no_weights):
    keys = ("trust_remote_code", "code_path", "accelerator_path", "--accelerator-path", "worker_python", "graph")
    for key in (*keys, "output_file_path", "warmup_request", "options"):
        assert f"sets {key}" in error_line(cli(*command.split(), "--config", write_record(file, **{key: "1"})))


@pytest.mark.parametrize("field", ["cache_dit_config", "cache_config", "diffusers_kwargs", "accelerators", "prompt"])
def test_a_record_cannot_nest_an_accelerator_path_in_another_field(field, cli, no_weights):
    Path("mine.py").write_text("open('ran', 'w').close()")
    record = {"prompt": "a", field: {"accelerator_path": "mine.py"}}
    error_line(cli("generate", "--config", write_record("edited.png", **record)))
    assert not Path("ran").exists()


@pytest.mark.parametrize("command", ["generate", "serve"])
def test_accelerators_are_flags(command):
    flags = ["--accelerator-path", "a.py", "b.py", "--accelerators", '{"mine": {"every": 2}}']
    assert _parser(command).parse(flags) == dict(accelerator_path=["a.py", "b.py"], accelerators={"mine": {"every": 2}})


def test_the_performance_dump(cli):
    cli(*GENERATE, "--prompt", PROMPT, "--no-save-output", "--perf-dump-path", "p.json", "--served-model-name", "mine")
    assert os.listdir() == ["p.json"]
    dump = json.loads(Path("p.json").read_text())
    assert (dump["tag"], dump["meta"]) == ("cli_generate", {"prompt": PROMPT, "model": "mine"})
    assert datetime.fromisoformat(dump["timestamp"]).utcoffset() == timedelta(0)
    assert dump["request_id"] and dump["commit_hash"] and dump["load_duration_ms"] > 0
    stages = {stage["name"]: stage["duration_ms"] for stage in dump["steps"]}
    assert list(stages) == ["encode", "denoise", "decode"]
    assert min(stages.values()) > 0 and sum(stages.values()) <= dump["total_duration_ms"]
    assert [step["step"] for step in dump["denoise_steps_ms"]] == [0, 1]
    assert sum(step["duration_ms"] for step in dump["denoise_steps_ms"]) == pytest.approx(stages["denoise"])
    memory = dump["memory_checkpoints"]["after_forward"]
    assert list(memory) == ["allocated_mb", "reserved_mb", "peak_allocated_mb", "peak_reserved_mb"]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("--help", 0),
        ("generate --help", 0),
        ("tune --help", 0),
        ("generate --model-path demo --width 0", 2),
        ("generate --model-path demo --nonsense", 2),
        ("tune demo", 2),
    ],
)
def test_help_and_flag_errors_do_not_import_torch(words, status):
    command = [sys.executable, "-X", "importtime", "-m", "impasto", *words.split()]
    run = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == status
    assert "pydantic" in imported and not imported & {"torch", "diffusers", "numpy"}


def test_a_graphs_help_has_its_own_flags_and_not_the_engines(cli):
    text = " ".join(cli("serve", "--graph", "voice", "--help").out.split())
    assert "--speech-to-text" in text and "--port" in text and "listen, chat, speak" in text
    assert "--vae-tiling" not in text


def test_the_demo_asks_the_hub_for_nothing(tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "LOCAL_KERNELS")}
    command = [sys.executable, "-m", "impasto", *map(str, GENERATE), "--prompt", PROMPT]
    with web_site({}) as hub:
        run = subprocess.run(command, cwd=tmp_path, env=env | {"HF_ENDPOINT": hub.url}, capture_output=True, text=True)
    assert (run.returncode, hub.asked) == (0, []), run.stderr


def test_a_late_error_is_one_line_in_a_real_process(tmp_path):
    command = [sys.executable, "-m", "impasto", *map(str, GENERATE), "--prompt", PROMPT, "--height", "1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    err = re.sub(r"Generating: \d+%\n", "", run.stderr)  # a slow start prints a line of progress
    assert "FluxPipeline failed" in error_line(SimpleNamespace(status=run.returncode, err=err))


def test_a_terminal_shows_a_bar_and_ctrl_c_keeps_what_is_finished(tmp_path):
    ours, theirs = pty.openpty()
    flags = ["--num-inference-steps", "12", "--prompt", PROMPT, "--num-outputs-per-prompt", "100"]
    command = [Path(sys.executable).with_name("impasto"), *map(str, GENERATE), *flags]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    settings = dict(cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=theirs)
    # A background job ignores SIGINT. A preexec_fn would run Python in a fork, where PyAV's threads can deadlock.
    restore_sigint = (
        "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", restore_sigint, *command]
    screen = bytearray()

    def watch():  # from the start, since a full terminal would stop the command before its first file
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen.extend(chunk)

    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, **settings) as process:
        os.close(theirs)
        watcher = pool.submit(watch)
        first = process.stdout.readline().decode().strip()
        process.send_signal(signal.SIGINT)
        watcher.result()
    assert process.returncode == 130
    assert b"Generating" in screen and b"interrupted" in screen and b"Traceback" not in screen
    assert tmp_path / first in list((tmp_path / "outputs").iterdir())
    for path in (tmp_path / "outputs").iterdir():
        Image.open(path).load()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are always UTF-8")
def test_a_file_name_holds_only_what_the_locale_can_encode():
    code = r"from impasto.media.formats import stem_for; print(stem_for('red \u732b ring'))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "red-ring\n"


def test_a_warning_from_loading_is_printed(cli):
    run = cli(*GENERATE, "--prompt", PROMPT, "--attention-backend", "sol_attn", "--device", "cpu")
    assert run.status == 0
    assert run.err.count("impasto: warning: attention_backend: on cpu, sol_attn runs in its reference form") == 1
