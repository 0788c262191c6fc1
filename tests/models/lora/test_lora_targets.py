"""Each LoRA goes where `lora_target` says, and a pair for Wan 2.2's experts is never mixed up without a warning."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from impasto import RequestError

import tiny
from helpers import arrays, close, same, together
from loading import load
from lora_files import (
    DIFFUSERS,
    KOHYA,
    Trainer,
    assert_as_merged,
    decibels,
    expected,
    fresh,
    generate,
    save,
    short_call,
)
from serving import Server, refusal

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

HIGH, LOW = EXPERTS = ["transformer", "transformer_2"]


@pytest.fixture(scope="module")
def wan(folder, tmp_path_factory):
    """A LoRA for each expert, and a stock pipeline with both merged."""
    files, pipe = tmp_path_factory.mktemp("experts"), fresh(folder("wan22"), "wan22")
    tensors = [KOHYA.merge(getattr(pipe, name)) for name in EXPERTS]
    a, b = (save(files / f"{name}.safetensors", each) for name, each in zip("ab", tensors, strict=True))
    with load(folder("wan22")) as engine:
        yield SimpleNamespace(engine=engine, pipe=pipe, tensors=tensors, a=a, b=b)


def test_each_expert_takes_its_own(wan):
    result = assert_as_merged(wan.engine, "wan22", wan.pipe, lora_path=[wan.a, wan.b], lora_target=EXPERTS)
    assert not result.warnings
    for targets in (EXPERTS[::-1], ["all", "all"]):
        other = generate(wan.engine, "wan22", lora_path=[wan.a, wan.b], lora_target=targets)
        assert decibels(arrays(other), arrays(result)) < 50


def test_one_file_may_have_a_scale_for_each_expert(wan, folder, tmp_path):
    pipe = fresh(folder("wan22"), "wan22")
    before = {key: weight.clone() for key, weight in pipe.transformer.state_dict().items()}
    file = save(tmp_path / "x.safetensors", KOHYA.merge(pipe.transformer))
    for key, weight in pipe.transformer_2.state_dict().items():
        weight += 0.5 * (pipe.transformer.state_dict()[key] - before[key])
    assert_as_merged(wan.engine, "wan22", pipe, lora_path=[file, file], lora_target=EXPERTS, lora_scale=[1, 0.5])


def test_one_file_that_names_both_experts(wan, folder, tmp_path):
    pipe = fresh(folder("wan22"), "wan22")
    tensors = DIFFUSERS.merge(pipe.transformer) | Trainer("transformer_2.").merge(pipe.transformer_2)
    assert_as_merged(wan.engine, "wan22", pipe, lora_path=save(tmp_path / "x.safetensors", tensors))


def test_a_pair_goes_by_its_names_unless_it_is_told_otherwise(wan, tmp_path):
    names = ("high_noise_model", "low_noise_model")
    pair = [save(tmp_path / f"{name}.safetensors", each) for name, each in zip(names, wan.tensors, strict=True)]
    result = assert_as_merged(wan.engine, "wan22", wan.pipe, lora_path=pair)
    assert (result.request.lora_target, result.warnings) == (EXPERTS, [])
    mixed = generate(wan.engine, "wan22", lora_path=pair, lora_target=["all", LOW])
    assert not close(arrays(mixed), arrays(result))
    assert len(mixed.warnings) == 1 and "is all for" in mixed.warnings[0] and "high_noise_model" in mixed.warnings[0]
    unsure = generate(wan.engine, "wan22", lora_path=save(tmp_path / "low_poly.safetensors", wan.tensors[0]))
    assert "goes into both experts" in unsure.warnings[0]


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        (
            ["wan2.2_t2v_lightx2v_4steps_lora_v1.1_high_noise", "wan2.2_t2v_lightx2v_4steps_lora_v1.1_low_noise"],
            EXPERTS,
        ),
        (["Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16", "Wan2.2-Lightning_HIGH_fp16"], [LOW, HIGH]),
        (["InkHighNoise", "InkLowNoise"], EXPERTS),
        (["ink-high-e40", "ink-low-e55"], EXPERTS),
        (["ink_hi", "ink_lo"], EXPERTS),
        (["ink_lonoise", "paper_hinoise"], [LOW, HIGH]),
        (["inkt2vhighnoise", "paper"], [HIGH, ""]),
        (["ink_H", "ink_L"], EXPERTS),
        (["ink_HN_v2", "ink_LN_v2"], EXPERTS),
        (["high_noise/epoch-4", "low_noise/epoch-4"], EXPERTS),
        (["low_poly_high_noise", "low_poly_low_noise"], EXPERTS),
        (["ink_lownoise", "paper"], [LOW, ""]),
        (["slow_motion", "highway", "flow_noise", "halo_noise", "lofi"], None),
    ],
)
def test_names_that_tell_the_expert(names, targets, wan, tmp_path):
    files = [save(tmp_path / f"{name}.safetensors", wan.tensors[0]) for name in names]
    assert wan.engine.processor.admit(dict(prompt="a fox", lora_path=files)).request.lora_target == targets


def test_a_nickname_keeps_its_target(wan, folder):
    right = expected(wan.pipe, "wan22")
    with load(folder("wan22"), lora_path=[wan.a, wan.b], lora_target=EXPERTS, lora_nickname=["a", "b"]) as engine:
        assert close(arrays(generate(engine, "wan22")), right)
        assert close(arrays(generate(engine, "wan22", lora_nickname=["b", "a"])), right)
        assert not close(arrays(generate(engine, "wan22", lora_target=EXPERTS[::-1])), right)


def test_jobs_that_differ_only_in_targets_are_kept_apart(wan):
    call = dict(seed=1, diffusers_kwargs=short_call("wan22"), lora_path=wan.a)
    requests = [call | dict(lora_target=target) for target in (*EXPERTS, "all")]
    alone = [arrays(wan.engine.generate(**request)) for request in requests]
    assert all(close(arrays(job.result()), own) for job, own in zip(together(wan.engine, requests), alone, strict=True))
    assert len({output[0].tobytes() for output in alone}) == 3


def test_a_target_confines_a_file_to_one_component(folder, tmp_path):
    pipe, other = fresh(folder("sd"), "sd"), fresh(folder("sd"), "sd")
    unet = KOHYA.merge(pipe.unet)
    file = save(tmp_path / "x.safetensors", unet | Trainer("lora_te_", dots="_").merge(other.text_encoder, "_proj"))
    with load(folder("sd")) as engine:
        result = assert_as_merged(engine, "sd", pipe, lora_path=file, lora_target="unet")
        assert "for text_encoder are off" in result.warnings[0]
        assert_as_merged(engine, "sd", other, lora_path=file, lora_target="text_encoder")
        with pytest.raises(RequestError, match="has layers for unet, and none for text_encoder"):
            generate(engine, "sd", lora_path=save(tmp_path / "y.safetensors", unet), lora_target="text_encoder")


def test_a_lora_can_target_one_stage_of_a_two_stage_run(folder, tmp_path):
    tiny.build_upsampler(tmp_path)
    call, changed = short_call("ltx2"), fresh(folder("ltx2"), "ltx2").transformer
    file = save(tmp_path / "x.safetensors", KOHYA.merge(changed))
    stages = {"stage_1": (changed, None), "stage_2": (None, changed), "all": (changed, changed)}
    with load(folder("ltx2"), upsampler_path=tmp_path) as engine:
        jobs = together(engine, [dict(seed=1, diffusers_kwargs=call, lora_path=file, lora_target=s) for s in stages])
        outputs = [arrays(job.result()) for job in jobs]
    for ours, transformers in zip(outputs, stages.values(), strict=True):
        right = tiny.stock_two_stage(folder("ltx2"), tmp_path, 1, transformers=transformers, **call)
        assert decibels(ours, [np.asarray(right.frames[0]), np.asarray(right.audio[0])]) > 60
    assert all(decibels(outputs[n - 1], outputs[n]) < 50 for n in range(3))


def test_bad_targets_are_refused_before_weights_load(wan, folder, no_weights):
    for options, message in [
        (dict(lora_path=wan.a, lora_target="transformer2"), "no 'transformer2'; did you mean transformer_2"),
        (dict(lora_path=wan.a, lora_target="vae"), "no 'vae'; give one of all, transformer, transformer_2, text_"),
        (dict(lora_path=wan.a, lora_target="stage_2"), "is stage_2, and this run has one stage"),
        (dict(lora_path=[wan.a, wan.b], lora_target=HIGH), "has 1 for 2 LoRAs"),
        (dict(lora_target=HIGH), "there is no LoRA"),
    ]:
        with pytest.raises(RequestError, match=f"lora_target: .*{message}"):
            load(folder("wan22"), **options)


@pytest.fixture(scope="module")
def sd(folder, tmp_path_factory):
    """A file for the UNet and the text encoder, and stock's image with each of the two merged."""
    pipes = {name: fresh(folder("sd"), "sd") for name in ("unet", "text_encoder")}
    tensors = KOHYA.merge(pipes["unet"].unet)
    tensors |= Trainer("lora_te_", dots="_").merge(pipes["text_encoder"].text_encoder, "_proj")
    file = save(tmp_path_factory.mktemp("sd-lora") / "ink.safetensors", tensors)
    outputs = {name: expected(pipe, "sd") for name, pipe in pipes.items()}
    assert decibels(*outputs.values()) < 50
    return SimpleNamespace(file=file, **outputs)


def test_the_command_line_and_a_reproduced_png(sd, cli, folder):
    call = [word for key, value in short_call("sd").items() for word in (f"--{key.replace('_', '-')}", value)]
    first = ["--model-path", folder("sd"), *call, "--seed", 1, "--lora-path", sd.file, "--lora-target", "unet"]
    for name, words in (("first.png", first), ("again.png", ["--config", "first.png"])):
        assert cli("generate", *words, "--device", "cpu", "--output-file-path", name).status == 0
        assert decibels([np.asarray(Image.open(name))], sd.unet) > 60


@pytest.mark.long
def test_over_http(sd, folder, tmp_path):
    def image(**fields):
        reply = server.http.post("/v1/images/generations", json=short_call("sd") | dict(seed=1) | fields)
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))))]

    flags = ["--lora-path", sd.file, "--lora-target", "unet", "--dit-precision", "fp32"]
    with Server(tmp_path, folder("sd"), *flags) as server:
        assert server.http.get("/v1/list_loras").json()["data"] == [dict(name="ink", scale=1, target="unet")]
        assert decibels(image(), sd.unet) > 60 and same(image(lora="ink"), image())
        assert decibels(image(lora=dict(name="ink", target="text_encoder")), sd.text_encoder) > 60
        server.http.post("/v1/set_lora", json=dict(lora_nickname="ink", target="text_encoder"))
        assert decibels(image(), sd.text_encoder) > 60
        assert (
            refusal(server.http.post("/v1/set_lora", json=dict(lora_nickname="ink", target="vae")))["param"] == "target"
        )
