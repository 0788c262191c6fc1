"""What a request leaves out comes from the load options, then from the checkpoint, and then from the pipeline."""

import copy
import json
import shutil
from pathlib import Path

import diffusers as D
import numpy as np
import pytest
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from PIL import Image

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.media.write import write_image
from impasto.models.presets import preset_for

import tiny
from helpers import ROOT, arrays, same, stock, stock_pipeline
from lora_files import KOHYA, fresh, save

SIZE = dict(height=64, width=64)
LOADED = "the options given when loading"


@pytest.fixture
def renamed(folder, tmp_path):
    """Return a function that copies a tiny family's folder under another name, with changes to its index."""

    def make(family, name, **index):
        path = shutil.copytree(folder(family), tmp_path / name)
        file = path / "model_index.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | index))
        return path

    return make


def weights_of(model, path):
    return shutil.copy(next((model / "transformer").glob("*.safetensors")), path)


def without_steps(family):
    return {key: value for key, value in tiny.CALLS[family].items() if key != "num_inference_steps"}


@pytest.mark.parametrize(
    ("family", "name", "index", "steps", "guidance", "source"),
    [
        ("zimage", "Z-Image-Turbo", {}, 8, 0, "Z-Image-Turbo, by its name"),
        ("krea2", "model", dict(is_distilled=True), 8, 0, "Krea 2 Turbo, by its index"),
        ("flux2klein", "model", dict(is_distilled=True), 4, 1, "distilled FLUX.2-klein, by its index"),
        ("flux", "FLUX.1-schnell", {}, 4, 3.5, "FLUX.1-schnell, by its name"),
        ("ernie", "ERNIE-Image-Turbo", {}, 8, 1, "ERNIE-Image-Turbo, by its name"),
    ],
)
def test_a_distilled_checkpoint_gets_its_own_settings(family, name, index, steps, guidance, source, renamed):
    path = renamed(family, name, **index)
    with Engine.from_pretrained(path, device="cpu") as model:
        result = model.generate(seed=0, **without_steps(family))
        asked = model.generate(seed=0, num_inference_steps=2, guidance_scale=2, **without_steps(family))
    expected = stock(
        stock_pipeline(path), 0, num_inference_steps=steps, guidance_scale=guidance, **without_steps(family)
    )
    assert same(arrays(result), expected)
    assert (result.defaults["num_inference_steps"], result.warnings) == (source, [])
    assert (asked.request.num_inference_steps, asked.request.guidance_scale) == (2, 2)
    assert asked.defaults.keys().isdisjoint(["num_inference_steps", "guidance_scale", "height"])


def test_sdxl_turbo_starts_its_few_steps_from_full_noise(renamed):
    path = renamed("sdxl", "sdxl-turbo")
    pipe = D.DiffusionPipeline.from_pretrained(path)
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    with Engine.from_pretrained(path, device="cpu") as model:
        result = model.generate("a", seed=0, **SIZE)
        assert model.processor.admit(dict(prompt="a")).request.width == 512
    assert same(arrays(result), stock(pipe, 0, prompt="a", num_inference_steps=4, guidance_scale=0, **SIZE))


def test_distilled_ltx2_runs_its_schedule_with_no_guidance(renamed):
    path = renamed("ltx2", "LTX-2.3-Distilled-Diffusers")
    config = path / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(use_dynamic_shifting=True, shift_terminal=0.1)))
    pipe = copy.copy(stock_pipeline(path))
    pipe.scheduler = D.FlowMatchEulerDiscreteScheduler()
    off = dict(guidance_scale=1, stg_scale=0, modality_scale=1, guidance_rescale=0)
    off |= {f"audio_{key}": value for key, value in off.items()}
    with Engine.from_pretrained(path, device="cpu") as model:
        result = model.generate(seed=0, diffusers_kwargs=without_steps("ltx2"))
        again = model.processor.admit(result.requests[0].given())
        fewer = model.processor.admit(dict(prompt="a", num_inference_steps=4))
    assert same(arrays(result), stock(pipe, 0, sigmas=DISTILLED_SIGMA_VALUES, **off, **without_steps("ltx2")))
    assert result.metrics["denoiser_calls_total"] == 8
    assert again.request == result.requests[0]
    assert "sigmas" not in fewer.arguments and fewer.scheduler.settings["use_dynamic_shifting"]


def test_a_weight_files_name_selects_a_preset_and_the_command_reports_it(cli, folder):
    file = weights_of(folder("zimage"), "z_image_turbo_bf16.safetensors")
    flags = ["--transformer-weights-path", file, "--device", "cpu", "--height", 64, "--width", 64]
    run = cli("generate", folder("zimage"), "--prompt", "a", *flags)
    assert run.status == 0, run.err
    said = " ".join(run.err.split())
    assert "Z-Image-Turbo, by its file's name: --guidance-scale 0.0, --num-inference-steps 8." in said
    assert "8 of 8 denoiser calls" in said


def test_a_turbo_file_overrules_the_index_of_its_base_model(folder, renamed, tmp_path):
    file = weights_of(folder("krea2"), tmp_path / "krea2_turbo_int8_convrot.safetensors")
    with Engine.from_pretrained(folder("krea2"), transformer_weights_path=file, device="cpu") as model:
        result = model.generate(seed=0, **without_steps("krea2"))
    turbo = stock_pipeline(renamed("krea2", "model", is_distilled=True))  # which has another shift
    assert same(arrays(result), stock(turbo, 0, num_inference_steps=8, guidance_scale=0, **without_steps("krea2")))


def test_a_schedule_in_the_index_is_the_default_and_gives_way_to_a_step_count(renamed, folder):
    path, call = renamed("qwenimage21", "model", sample_sigmas=[1.0, 0.9, 0.3]), without_steps("qwenimage21")
    with Engine.from_pretrained(path, device="cpu") as model:
        own = model.generate(seed=0, diffusers_kwargs=call)
        two = model.generate(seed=0, num_inference_steps=2, diffusers_kwargs=call)
    assert own.request.num_inference_steps == 3
    assert same(arrays(own), stock(stock_pipeline(path), 0, **call))
    assert same(arrays(two), stock(stock_pipeline(folder("qwenimage21")), 0, num_inference_steps=2, **call))


def test_qwen_image_is_guided_from_a_bare_prompt(engine, folder):
    call = dict(SIZE, prompt="a", num_inference_steps=2)
    result = engine("qwenimage").generate(seed=0, **call)
    assert same(arrays(result), stock(stock_pipeline(folder("qwenimage")), 0, negative_prompt=" ", **call))
    assert (result.metrics["denoiser_calls_total"], result.defaults["true_cfg_scale"]) == (4, "the pipeline")
    unguided = engine("qwenimage").generate(true_cfg_scale=1, **call)
    assert (unguided.metrics["denoiser_calls_total"], unguided.warnings) == (2, [])


def test_a_few_step_lora_warns_of_the_defaults_that_it_was_not_made_for(engine, folder, tmp_path):
    tensors = KOHYA.merge(fresh(folder("qwenimage"), "qwenimage").transformer)
    lora = save(tmp_path / "Qwen-Image-Lightning-4steps-V1.0.safetensors", tensors)

    def warnings(**request):
        return engine("qwenimage").processor.admit(dict(prompt="a", lora_path=lora) | request).warnings

    assert "with num_inference_steps 50 and true_cfg_scale 4.0; it may want num_inference_steps 4 and" in warnings()[0]
    assert warnings(num_inference_steps=6)[0].endswith("with true_cfg_scale 4.0; it may want true_cfg_scale 1.0")
    assert warnings(num_inference_steps=6, true_cfg_scale=1) == warnings(lora_scale=0) == []
    assert warnings(lora_path=save(tmp_path / "ink_4000steps.safetensors", tensors)) == []


def test_a_png_that_was_made_with_no_negative_prompt_is_reproduced_without_one(cli, folder):
    call = dict(SIZE, prompt="a", num_inference_steps=2, true_cfg_scale=4.0)
    (unguided,) = stock(stock_pipeline(folder("qwenimage")), 0, **call)
    write_image(Path("old.png"), Image.fromarray(unguided), dict(call, model_path=str(folder("qwenimage")), seed=0))
    assert cli("generate", "--config", "old.png", "--device", "cpu", "--output-file-path", "new.png").status == 0
    assert np.array_equal(Image.open("new.png"), unguided)


SCHNELL = dict(guidance_embeds=False, num_layers=19, num_single_layers=38)


@pytest.mark.parametrize(
    ("pipeline", "index", "transformer", "base", "files", "steps"),
    [
        ("ZImagePipeline", {}, {}, "Tongyi-MAI/Z-Image", [], None),
        ("ZImagePipeline", {}, {}, "/turbo/Z-Image", [], None),
        ("ZImagePipeline", {}, {}, "/hub/models--Tongyi-MAI--Z-Image-Turbo/snapshots/0a1b", [], 8),
        ("ZImagePipeline", {}, {}, None, ["zImageTurbo_v1.safetensors"], 8),
        ("ZImagePipeline", {}, {}, None, ["z_image_bf16.safetensors"], None),
        ("ZImagePipeline", {}, {}, "Tongyi-MAI/Z-Image-Turbo", ["mine.safetensors"], 8),
        ("ZImagePipeline", {}, {}, "Tongyi-MAI/Z-Image-Turbo", ["z_image_de_turbo.safetensors"], None),
        ("Flux2KleinPipeline", dict(is_distilled=True), {}, "a/b", ["flux-2-klein-base-4b.safetensors"], None),
        ("Flux2KleinPipeline", dict(is_distilled=False), {}, "a/b", ["flux-2-klein-4b-fp8.safetensors"], 4),
        ("Flux2KleinPipeline", dict(is_distilled=False), {}, "a/klein", [], None),
        ("Flux2KleinPipeline", dict(is_distilled=False), {}, "a/b", ["myKlein9B_v1.safetensors"], None),
        ("Flux2KleinPipeline", dict(is_distilled=True), {}, "a/b", ["myKlein9B_v1.safetensors"], 4),
        ("Flux2KleinPipeline", dict(is_distilled=True), {}, "a/b", ["flux2Klein_base4B.safetensors"], None),
        ("ZImagePipeline", {}, {}, None, ["zimageturbo_v1.safetensors"], 8),
        ("ZImagePipeline", {}, {}, None, ["zimagedeturbo.safetensors"], None),
        ("ZImagePipeline", {}, {}, None, ["turbocharged.safetensors"], None),
        ("ZImagePipeline", {}, {}, "Tongyi-MAI/Z-Image-Turbo", ["rawRealism_zit_v2.safetensors"], 8),
        ("Krea2Pipeline", dict(is_distilled=True), {}, "a/b", ["krea2_raw_bf16.safetensors"], None),
        ("HunyuanVideo15Pipeline", {}, {}, "a/b", ["hunyuanvideo1.5_480p_i2v_step_distilled_fp16.safetensors"], 12),
        ("HunyuanVideo15Pipeline", {}, {}, "a/b", ["hunyuanvideo1.5_720p_t2v_fp16.safetensors"], None),
        ("FluxPipeline", {}, SCHNELL, "model", [], 4),
        ("FluxPipeline", {}, SCHNELL, "flux-dev-de-distill", [], None),
        ("FluxPipeline", {}, {}, "black-forest-labs/FLUX.1-dev", ["flux1-schnell-Q4_0.gguf"], 4),
        ("StableDiffusionXLPipeline", {}, {}, None, ["sd_xl_turbo_1.0_fp16.safetensors"], 4),
        ("StableDiffusionXLPipeline", {}, {}, None, ["DreamShaperXL_Turbo_v2.safetensors"], None),
        ("StableDiffusionXLPipeline", {}, {}, None, ["sdxl_lightning_2step.safetensors"], 2),
        ("StableDiffusionXLPipeline", {}, {}, None, ["finetune_5000steps.safetensors"], None),
        ("WanPipeline", {}, {}, "a/b", ["transformer_2=wan_low_noise_4step.safetensors"], 4),
        ("MiniMaxH3ModularPipeline", {}, {}, "a/b", ["fasth3_8step_v2.safetensors"], 9),  # it counts the last sigma
    ],
)
def test_detection_of_distilled_checkpoints(pipeline, index, transformer, base, files, steps):
    assert preset_for(pipeline, index, transformer, base, files).values.get("num_inference_steps") == steps


def test_other_checkpoints_keep_their_defaults(folder):
    def admitted(model):
        return open_model(dict(model_path=model, device="cpu")).admit(dict(prompt="a"))

    scenes = admitted(ROOT / "benchmarks/scenes-flux")  # it has no guidance input, like schnell
    assert (scenes.request.num_inference_steps, set(scenes.sources.values())) == (28, {"the pipeline"})
    assert admitted("demo").request.num_inference_steps == 50
    sizes = [(each.height, each.width) for each in (admitted(folder(f)).request for f in ("wan22-ti2v", "wan21"))]
    assert sizes == [(704, 1280), (480, 832)]


def test_load_options_come_between_the_request_and_the_checkpoint(renamed):
    path = renamed("zimage", "Z-Image-Turbo")
    with Engine.from_pretrained(path, device="cpu", num_inference_steps=3, strength=0.7, **SIZE) as model:
        result = model.generate("a", seed=0, width=32)
        edit = model.processor.admit(dict(prompt="a", image_path=tiny.GRADIENT))
    call = dict(prompt="a", height=64, width=32, num_inference_steps=3, guidance_scale=0)
    assert same(arrays(result), stock(stock_pipeline(path), 0, **call))
    assert result.defaults == {
        **dict.fromkeys(("height", "num_inference_steps"), LOADED),
        "guidance_scale": "Z-Image-Turbo, by its name",
        "max_sequence_length": "the pipeline",
    }
    assert edit.arguments["strength"] == 0.7


@pytest.mark.parametrize(
    ("loaded", "asked", "field", "value"),
    [
        (dict(num_inference_steps=9), dict(sigmas=[1.0, 0.5]), "num_inference_steps", 2),
        (dict(diffusers_kwargs={"sigmas": [1.0, 0.5]}), {}, "num_inference_steps", 2),
        (dict(diffusers_kwargs={"sigmas": [1.0, 0.5]}), dict(num_inference_steps=3), "diffusers_kwargs", None),
        (dict(height=32), dict(diffusers_kwargs={"height": 48}), "height", 48),
        (dict(negative_prompt="blur"), dict(true_cfg_scale=1), "negative_prompt", None),
        (dict(flow_shift=2), dict(scheduler_config={"shift": 3}), "flow_shift", None),
        (dict(scheduler_config={"shift": 3}), dict(flow_shift=2), "scheduler_config", None),
        (dict(guidance_scale=2), dict(guidance_scale=0), "guidance_scale", 0),
    ],
)
def test_a_default_gives_way_to_the_request(loaded, asked, field, value):
    call = open_model(dict(loaded, model_path="demo", device="cpu")).admit(dict(asked, prompt="a"))
    assert getattr(call.request, field) == value


@pytest.mark.parametrize(
    ("family", "loaded", "message"),
    [
        ("flux", dict(num_frames=9), "num_frames: FluxPipeline does not take it"),
        ("flux", dict(num_inference_steps=0), "num_inference_steps: "),
        ("flux", dict(negative_prompt="blur"), "negative_prompt: has no effect at true_cfg_scale 1"),
        ("flux", dict(diffusers_kwargs={"sigma": 1}), "has no argument sigma"),
        ("flux", dict(diffusers_kwargs={"prompt": "a"}), "belongs to a request"),
        ("ltx2", dict(width=50), "width: must be a multiple of 32"),
        ("sd", dict(flow_shift=3), "flow_shift: .* has no flow shift"),
    ],
)
def test_a_default_that_no_request_could_take_is_refused_at_load(family, loaded, message, folder):
    with pytest.raises(RequestError, match=message):
        open_model(dict(loaded, model_path=folder(family), device="cpu"))
