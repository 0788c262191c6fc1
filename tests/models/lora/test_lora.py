"""LoRAs give the output of stock diffusers, and switching one off restores the base model."""

import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from PIL import Image

from impasto import RequestError
from impasto.models.lora import adapters

import tiny
from helpers import GENERATE, PROMPT, Gate, arrays, close, same, stock, stock_pipeline, watching
from loading import load, made, own_pipeline, write_lora

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


@pytest.fixture(scope="module")
def flux(folder, tmp_path_factory):
    """Two LoRAs, one of which changes the text encoder too, and stock diffusers' outputs with them."""
    files, pipe, call = tmp_path_factory.mktemp("loras"), own_pipeline(folder("flux")), tiny.CALLS["flux"]
    x = write_lora(files / "x.safetensors", pipe, 1)
    y = write_lora(files / "y.safetensors", pipe, 2, ("to_v", "to_k", "v_proj"), ("transformer", "text_encoder"), 3)
    outputs = {"base": stock(pipe, 1, **call)}
    pipe.load_lora_weights(x, adapter_name="x")
    pipe.load_lora_weights(y, adapter_name="y")
    for name, scales in dict(x={"x": 1}, y={"y": 1}, half={"x": 0.5}, both={"x": 0.5, "y": -0.7}).items():
        pipe.set_adapters(list(scales), list(scales.values()))
        pipe.text_encoder.set_adapter("y") if "y" in scales else None
        pipe.text_encoder.enable_adapters() if "y" in scales else pipe.text_encoder.disable_adapters()
        outputs[name] = stock(pipe, 1, **call)
    assert len({output[0].tobytes() for output in outputs.values()}) == 5
    requests = {
        "base": dict(lora_path=[]),
        "x": dict(lora_path=x),
        "y": dict(lora_path=y),
        "half": dict(lora_path=x, lora_scale=0.5),
        "both": dict(lora_path=[x, y], lora_scale=[0.5, -0.7]),
    }
    return SimpleNamespace(path=folder("flux"), x=x, y=y, outputs=outputs, requests=requests)


@pytest.mark.parametrize(
    "options", [{}, dict(dit_layerwise_offload=True), dict(dit_cpu_offload=True, text_encoder_cpu_offload=True)]
)
def test_each_request_matches_stock_sequentially_and_concurrently(options, flux):
    with load(flux.path, **options) as engine:
        for name in ("base", "x", "y", "base", "both", "half", "x"):
            assert same(made(engine, "flux", **flux.requests[name]), flux.outputs[name]), name
        assert same(made(engine, "flux", lora_path=[flux.x, flux.y], lora_scale=0), flux.outputs["base"])
        jobs = {name: engine.submit(seed=1, **tiny.CALLS["flux"], **asked) for name, asked in flux.requests.items()}
        for name, job in jobs.items():
            assert close(arrays(job.result()), flux.outputs[name]), name


def test_the_request_wins_over_the_loads_default(flux):
    with load(flux.path, lora_path=flux.x, lora_scale=0.5, lora_nickname="ink") as engine:
        assert same(made(engine, "flux"), flux.outputs["half"])
        assert same(made(engine, "flux", lora_scale=1), flux.outputs["x"])
        assert same(made(engine, "flux", lora_path=[]), flux.outputs["base"])
        assert same(made(engine, "flux", lora_path=flux.y, lora_nickname="oil"), flux.outputs["y"])
        assert same(made(engine, "flux", lora_nickname=["ink", "oil"], lora_scale=[0.5, -0.7]), flux.outputs["both"])


def test_a_run_with_a_speedup_keeps_its_own_lora(flux):
    with load(flux.path) as engine:
        requests = [
            tiny.CALLS["flux"] | flux.requests[name] | dict(seed=1, num_inference_steps=16, speedup=2)
            for name in ("x", "base")
        ]
        alone = [arrays(engine.generate(**request)) for request in requests]
        together = [job.result() for job in [engine.submit(**request) for request in requests]]
    assert together[0].metrics["steps_skipped"] == [list(range(1, 16, 2))]
    assert all(map(same, alone, map(arrays, together))) and not same(*alone)


def test_a_lora_applies_to_both_experts(folder, tmp_path):
    pipe = own_pipeline(folder("wan22"))
    file = write_lora(tmp_path / "wan.safetensors", pipe, 1)
    pipe.load_lora_weights(file, adapter_name="x")
    first_only = stock(pipe, 1, **tiny.CALLS["wan22"])
    pipe.load_lora_weights(file, adapter_name="x", load_into_transformer_2=True)
    with load(folder("wan22"), lora_path=tmp_path) as engine:
        ours = made(engine, "wan22")
    assert same(ours, stock(pipe, 1, **tiny.CALLS["wan22"])) and not same(ours, first_only)


def test_a_pipeline_with_no_loader_of_its_own(folder, tmp_path):
    pipe = own_pipeline(folder("longcat"))
    assert not hasattr(pipe, "load_lora_weights")
    file = write_lora(tmp_path / "x.safetensors", pipe, 1)
    pipe.transformer.load_lora_adapter(safetensors.torch.load_file(file))
    with load(folder("longcat")) as engine:
        ours = made(engine, "longcat", lora_path=file)
        assert same(ours, stock(pipe, 1, **tiny.CALLS["longcat"])) and not same(ours, made(engine, "longcat"))


@pytest.mark.parametrize("cache", [None, {"residual_diff_threshold": 1e-9}], ids=["plain", "block cache"])
def test_an_evicted_lora_is_reloaded_for_a_running_job(cache, flux, monkeypatch):
    monkeypatch.setattr(adapters, "MAX_LOADED", 1)
    with load(flux.path) as engine:
        gate = Gate(1)
        with watching(engine, gate):
            call = dict(tiny.CALLS["flux"], seed=1, cache_config=cache)
            jobs = {name: engine.submit(**call, **flux.requests[name]) for name in "xy"}
            gate.opened.set()
            assert all(same(arrays(job.result()), flux.outputs[name]) for name, job in jobs.items())
        assert len(engine._model.denoisers[0].transformer_blocks[0].attn.to_v.impasto_loras) == 1
        assert same(made(engine, "flux"), flux.outputs["base"])


def test_nothing_is_switched_while_the_loras_stay_the_same(flux, monkeypatch):
    with load(flux.path, lora_path=flux.x) as engine:
        made(engine, "flux")
        monkeypatch.setattr(adapters.Adapters, "_switch", None)
        assert same(made(engine, "flux"), flux.outputs["x"])


def test_a_file_that_is_written_again_is_read_again(flux, tmp_path):
    file = tmp_path / "training.safetensors"
    with load(flux.path) as engine:
        for name in "xy":
            shutil.copy(getattr(flux, name), file)
            assert same(made(engine, "flux", lora_path=file), flux.outputs[name])


def pair(layer, inputs=32, outputs=32):
    return {f"{layer}.lora_A.weight": torch.ones(2, inputs), f"{layer}.lora_B.weight": torch.ones(outputs, 2)}


def test_a_lora_that_does_not_fit_is_refused_and_leaves_no_trace(flux, tmp_path):
    attention = "transformer.transformer_blocks.0.attn"
    misfits = {
        "another model's": pair("unet.mid_block.to_q"),
        "no such layer": pair("transformer.nowhere.to_q"),
        "another width": pair(f"{attention}.to_q", outputs=8),
        "widens the input": pair("transformer.x_embedder", inputs=32),
        "half a pair": pair(f"{attention}.to_q") | {f"{attention}.to_k.lora_B.weight": torch.ones(32, 2)},
    }
    with load(flux.path, lora_path=flux.x) as engine:
        for name, state in misfits.items():
            safetensors.torch.save_file(state, file := tmp_path / f"{name}.safetensors")
            with pytest.raises(RequestError, match=r"lora_path: .* does not fit this model"):
                made(engine, "flux", lora_path=file, lora_scale=0)
            assert same(made(engine, "flux"), flux.outputs["x"]), name
            assert same(made(engine, "flux", lora_path=[]), flux.outputs["base"]), name
    with pytest.raises(RequestError, match="matches no layer"):
        load(flux.path, lora_path=tmp_path / "another model's.safetensors")


def test_bad_options_are_refused_before_weights_load(flux, folder, tmp_path, no_weights):
    (tmp_path / "text.safetensors").write_text("no tensors")
    (tmp_path / "pickle.bin").write_text("")
    weights = flux.path / "transformer/diffusion_pytorch_model.safetensors"
    for options, message in [
        (dict(lora_path=tmp_path / "absent.safetensors"), "lora_path: .* is not a file"),
        (dict(lora_path=tmp_path / "text.safetensors"), "lora_path: cannot read"),
        (dict(lora_path=tmp_path / "pickle.bin"), "lora_path: .* not a .safetensors"),
        (dict(lora_path=weights), "lora_path: .* no LoRA weights"),
        (dict(lora_path=[flux.x, flux.x]), "lora_path: .* twice"),
        (dict(lora_path=flux.x.parent), "lora_weight_name: .* x.safetensors, y.safetensors"),
        (dict(lora_path=flux.x, lora_weight_name="y.safetensors"), "lora_weight_name: is for a folder"),
        (dict(lora_path=flux.x, lora_scale=[1, 2]), "lora_scale: has 2 for 1"),
        (dict(lora_path=flux.x, lora_scale=1e9), "lora_scale: .* limits"),
        (dict(lora_scale=0), "lora_scale: there is no LoRA"),
        (dict(lora_nickname="ink"), "lora_nickname: no LoRA is named ink"),
    ]:
        with pytest.raises(RequestError, match=message):
            load(flux.path, **options)


def test_diffusers_own_scale_is_refused(demo):
    with pytest.raises(RequestError, match="give lora_scale"):
        demo.submit(PROMPT, diffusers_kwargs={"joint_attention_kwargs": {"scale": 0}})


def test_a_png_is_reproduced_with_its_lora_and_load_options(cli, folder, tmp_path):
    write_lora(tmp_path / "x.safetensors", stock_pipeline(folder("demo")), 1)
    lora = ["--lora-path", ".", "--lora-weight-name", "x.safetensors", "--lora-scale", 0.3, "--lora-nickname", "ink"]
    runs = {
        "first": [*GENERATE, "--prompt", PROMPT, *lora, "--quantization", "int8"],
        "again": ["generate", "--config", "first.png", "--device", "cpu"],
        "plain": ["generate", "--config", "first.png", "--device", "cpu", "--lora-path"],
    }
    assert [cli(*words, "--output-file-path", f"{name}.png").status for name, words in runs.items()] == [0, 0, 0]
    first, again, plain = (Image.open(f"{name}.png").tobytes() for name in runs)
    assert first == again != plain
