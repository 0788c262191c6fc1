"""Weight files for each component, against stock diffusers with the same weights dequantized independently."""

import hashlib
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

from impasto import GenerationError, ImpastoWarning, ModelError, RequestError
from impasto.engine.open_model import open_model

import original_names
import tiny
from helpers import psnr, same
from loading import load, made, own_pipeline
from tuning import quick_plan
from weight_files import (
    bytes_of,
    dequantized,
    described,
    output_of,
    read,
    retrained,
    write,
    write_gguf,
    write_quantized,
)

PREFIX = "model.diffusion_model."
WEIGHT_ONLY = dict(full_precision_matrix_mult=True)  # so that the output can be compared with stock diffusers'


def stock_of(folder, family):
    return tiny.load_modular(folder(family)) if family in tiny.MODULAR_CALLS else own_pipeline(folder(family))


def assert_matches(engine, pipe, family, *names):
    """Compare each weight of these components, since the output hardly depends on some, and then the output."""
    for name in names:
        ours = getattr(engine._model.pipeline, name)
        for key, expected in getattr(pipe, name).state_dict().items():
            path, _, attribute = key.rpartition(".")
            found = getattr(ours.get_submodule(path), attribute)
            torch.testing.assert_close(found.dequantize() if hasattr(found, "_qdata") else found, expected, msg=key)
    assert psnr(made(engine, family)[0], output_of(pipe, family)[0]) > 60


@pytest.mark.parametrize("family", original_names.DENOISERS)
def test_a_rotated_int8_denoiser_in_its_original_names(family, folder, tmp_path):
    pipe, naming = stock_of(folder, family), original_names.DENOISERS[family]
    state = naming(retrained(pipe.transformer))
    file = write_quantized(tmp_path / "x.safetensors", state, "rotated-int8", PREFIX, **WEIGHT_ONLY)
    naming.restore(pipe.transformer, dequantized(read(file, PREFIX)))
    with load(folder(family), transformer_weights_path=f"transformer={file}") as engine:
        assert_matches(engine, pipe, family, "transformer")
        assert bytes_of(engine._model.pipeline.transformer) < 0.5 * bytes_of(pipe.transformer)


def older_fp8(stored):
    renamed = {
        k.replace("weight_scale", "scale_weight").replace("input_scale", "scale_input"): t for k, t in stored.items()
    }
    marker = {"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)}
    return {key: tensor for key, tensor in renamed.items() if "comfy_quant" not in key} | marker


@pytest.mark.parametrize("layout", ["fp8", "older fp8", "fp8 in the header", "int8", "nvfp4", "mxfp8"])
def test_scales_follow_their_rows_in_each_layout(layout, folder, tmp_path):
    pipe, file = own_pipeline(folder("flux")), tmp_path / "x.safetensors"
    state = original_names.FLUX(pipe.transformer.state_dict())
    settings = WEIGHT_ONLY if layout == "int8" else dict(save_quant_metadata="header" in layout)
    stored = read(write_quantized(file, state, "fp8" if " " in layout else layout, **settings))
    original_names.FLUX.restore(pipe.transformer, dequantized(stored))
    if layout == "older fp8":
        write(file, older_fp8(stored), PREFIX)
    elif "header" in layout:
        with safe_open(file, "pt") as opened:
            header = opened.metadata()
        write(file, {key: tensor for key, tensor in stored.items() if "comfy_quant" not in key}, PREFIX, header)
    with load(folder("flux"), transformer_weights_path=file) as engine:
        assert_matches(engine, pipe, "flux", "transformer")
        assert bytes_of(engine._model.pipeline.transformer) < 0.6 * bytes_of(pipe.transformer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_plain_file_of_any_float_type(dtype, folder, tmp_path):
    pipe = own_pipeline(folder("wan21"))
    state = {key: tensor.to(dtype) for key, tensor in original_names.WAN(pipe.transformer.state_dict()).items()}
    original_names.WAN.restore(pipe.transformer, state)
    with load(folder("wan21"), transformer_weights_path=write(tmp_path / "x.safetensors", state, PREFIX)) as engine:
        assert_matches(engine, pipe, "wan21", "transformer")


@pytest.mark.parametrize(
    ("family", "name", "layout"),
    [
        ("flux", "text_encoder", "fp8"),
        ("flux", "text_encoder_2", "fp8"),
        ("wan21", "text_encoder", "fp8"),
        ("flux2klein", "text_encoder", "rotated-int8"),
        ("zimage", "text_encoder", "nvfp4"),
        ("qwenimage", "text_encoder", "fp8"),
        ("krea2", "text_encoder", "rotated-int8"),
    ],
)
def test_a_quantized_text_encoder_finds_its_component(family, name, layout, folder, tmp_path):
    pipe = stock_of(folder, family)
    encoder = getattr(pipe, name)
    state = {key: tensor for key, tensor in retrained(encoder).items() if key != "encoder.embed_tokens.weight"}
    file = write_quantized(tmp_path / "x.safetensors", state, layout, **WEIGHT_ONLY if "int8" in layout else {})
    assert not encoder.load_state_dict(dequantized(read(file)), strict=False).unexpected_keys
    with load(folder(family), text_encoder_path=file) as engine:
        assert_matches(engine, pipe, family, name)
        assert bytes_of(getattr(engine._model.pipeline, name)) < 0.8 * bytes_of(encoder)


@pytest.mark.parametrize(
    ("family", "architecture", "naming"),
    [("flux2klein", "qwen3", original_names.LLAMA_CPP), ("wan21", "t5encoder", original_names.LLAMA_CPP_T5)],
)
def test_a_gguf_text_encoder_has_the_names_of_llama_cpp(family, architecture, naming, folder, tmp_path):
    pipe = own_pipeline(folder(family))
    state = {key: t for key, t in retrained(pipe.text_encoder).items() if key != "encoder.embed_tokens.weight"}
    values = write_gguf(tmp_path / "x.gguf", architecture, naming(state))
    pipe.text_encoder.load_state_dict({key: values[next(iter(naming({key: t})))] for key, t in state.items()}, False)
    with load(folder(family), text_encoder_path=tmp_path / "x.gguf") as engine:
        assert psnr(made(engine, family), output_of(pipe, family)) > 50  # diffusers unpacks in float16
        assert bytes_of(engine._model.pipeline.text_encoder) < 0.5 * bytes_of(pipe.text_encoder)


def test_a_language_model_without_its_head_and_with_the_names_of_another_class(folder, tmp_path):
    pipe = own_pipeline(folder("flux2klein"))
    retrained(pipe.text_encoder)
    file = write(tmp_path / "x.safetensors", pipe.text_encoder.model.state_dict())
    with load(folder("flux2klein"), text_encoder_path=file) as engine:
        assert psnr(made(engine, "flux2klein"), output_of(pipe, "flux2klein")) > 60


def test_layers_that_a_file_leaves_out_never_reach_an_output(folder, tmp_path):
    state = own_pipeline(folder("wan21")).text_encoder.state_dict()
    with pytest.raises(ModelError, match=r"it lacks encoder\.final_layer_norm"):
        load(folder("wan21"), text_encoder_path=write(tmp_path / "t5.safetensors", without(state, "final_layer")))
    encoder = own_pipeline(folder("flux2klein")).text_encoder
    state = {key: t for key, t in encoder.state_dict().items() if "layers" not in key or "layers.0." in key}
    with pytest.warns(ImpastoWarning, match="leaves out the last"):
        engine = load(folder("flux2klein"), text_encoder_path=write(tmp_path / "qwen.safetensors", state))
    with engine, pytest.raises(GenerationError, match="finite"):
        made(engine, "flux2klein")


def test_an_encoder_without_its_last_layers_can_be_quantized(folder, tmp_path):
    pipe = tiny.load_modular(folder("minimax-h3"))
    state = without(without(pipe.text_encoder.state_dict(), "layers.50."), "language_model.norm.")
    options = dict(text_encoder_path=write(tmp_path / "x.safetensors", state), text_encoder_quantization="int8")
    with pytest.warns(ImpastoWarning, match="leaves out the last 1"):
        engine = load(folder("minimax-h3"), **options)
    with engine:
        assert psnr(made(engine, "minimax-h3")[0], output_of(pipe, "minimax-h3")[0]) > 42


@pytest.mark.parametrize(
    ("family", "naming"),
    [
        ("flux", original_names.IMAGE_VAE),
        ("flux2klein", original_names.IMAGE_VAE),
        ("hunyuanvideo15", original_names.HUNYUAN_VIDEO_15_VAE),
        ("qwenimage21", original_names.NESTED_WAN_VAE),
        ("wan21", original_names.UNCHANGED),  # in diffusers' names: the next test has the original ones
    ],
)
def test_a_vae_in_its_original_names(family, naming, folder, tmp_path):
    pipe = own_pipeline(folder(family))
    with load(folder(family), vae_path=write(tmp_path / "x.safetensors", naming(retrained(pipe.vae)))) as engine:
        assert_matches(engine, pipe, family, "vae")


@pytest.mark.parametrize("family", ["wan21", "qwenimage"])
def test_the_vae_of_wan_21_in_its_original_names(family, folder, tmp_path):
    """The VAE has the published depth, which diffusers' converter relies on."""
    small, model = own_pipeline(folder(family)).vae, shutil.copytree(folder(family), tmp_path / "model")
    vae = type(small).from_config(small.config, base_dim=4, dim_mult=[1, 2, 4, 4], num_res_blocks=2)
    vae.save_config(model / "vae")
    file = write(tmp_path / "wan_2.1_vae.safetensors", original_names.FLAT_WAN_VAE(retrained(vae)))
    assert "decoder.upsamples.14.residual.6.weight" in read(file)
    with load(model, vae_path=file) as engine:
        torch.testing.assert_close(engine._model.pipeline.vae.state_dict(), vae.state_dict())


def all_in_one(pipe):
    """Return the pipeline's weights in the layout of Stability AI's SDXL checkpoint."""
    second = original_names.OPEN_CLIP(retrained(pipe.text_encoder_2))
    second |= {"text_projection": second.pop("text_projection.weight").T, "logit_scale": torch.ones(())}
    first = {f"text_model.{key.removeprefix('text_model.')}": t for key, t in retrained(pipe.text_encoder).items()}
    sections = {
        PREFIX: original_names.SDXL(retrained(pipe.unet)),
        "first_stage_model.": original_names.IMAGE_VAE(retrained(pipe.vae)),
        "conditioner.embedders.0.transformer.": first,
        "conditioner.embedders.1.model.": second,
    }
    return {prefix + key: tensor for prefix, state in sections.items() for key, tensor in state.items()}


def without(state, text):
    return {key: tensor for key, tensor in state.items() if text not in key}


def test_an_all_in_one_checkpoint_needs_only_the_configs_of_its_base_model(folder, tmp_path, cli):
    pipe = own_pipeline(folder("sdxl"))
    file = write(tmp_path / "x.safetensors", all_in_one(pipe) | {"v_pred": torch.empty(0)})
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction")
    configs = shutil.copytree(folder("sdxl"), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    with load(file, base_model=configs) as engine:
        assert_matches(engine, pipe, "sdxl", "unet", "vae", "text_encoder", "text_encoder_2")
    assert "StableDiffusionXLPipeline" in cli("info", file, "--base-model", configs).out


def test_the_base_model_or_another_file_gives_what_a_checkpoint_lacks(folder, tmp_path):
    pipe, base = own_pipeline(folder("sdxl")), own_pipeline(folder("sdxl"))
    file = write(tmp_path / "x.safetensors", without(all_in_one(pipe), "conditioner"))
    pipe.register_modules(text_encoder=base.text_encoder, text_encoder_2=base.text_encoder_2, vae=base.vae)
    vae = folder("sdxl") / "vae/diffusion_pytorch_model.safetensors"
    with load(file, base_model=folder("sdxl"), vae_path=vae) as engine:
        assert_matches(engine, pipe, "sdxl", "unet", "vae", "text_encoder", "text_encoder_2")


@pytest.mark.parametrize("family", ["ltx2", "ltx23"])
def test_an_ltx2_checkpoint_has_connectors_and_a_vocoder(family, folder, tmp_path):
    pipe = own_pipeline(folder(family))
    state = original_names.LTX2_CONNECTORS(retrained(pipe.connectors))
    state |= {PREFIX + key: t for key, t in original_names.LTX2(retrained(pipe.transformer)).items()}
    with load(folder(family), transformer_weights_path=write(tmp_path / "dit.safetensors", state)) as engine:
        assert_matches(engine, pipe, family, "transformer", "connectors")
    state |= {f"vocoder.{key}": t for key, t in original_names.LTX2_VOCODER(retrained(pipe.vocoder)).items()}
    with load(write(tmp_path / "x.safetensors", state), base_model=folder(family)) as engine:
        assert_matches(engine, pipe, family, "transformer", "connectors", "vocoder")


def test_an_option_takes_only_its_own_part_of_a_checkpoint(folder, tmp_path):
    pipe, other = own_pipeline(folder("sdxl")), own_pipeline(folder("sdxl"))
    state = all_in_one(other) | {"v_pred": torch.empty(0)}
    pipe.vae = other.vae
    with pytest.warns(ImpastoWarning, match="holds the denoiser and the text encoder too"):
        engine = load(folder("sdxl"), vae_path=write(tmp_path / "x.safetensors", state))
    with engine:
        assert_matches(engine, pipe, "sdxl", "unet", "vae", "text_encoder", "text_encoder_2")
    with pytest.raises(RequestError, match=r"vae_path: .* and no VAE"):
        load(folder("sdxl"), vae_path=write(tmp_path / "y.safetensors", without(state, "first_stage")))


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        (["a", "b"], ["transformer", "transformer_2"]),
        (["wan2.2_t2v_low_noise_14B", "wan2.2_t2v_high_noise_14B"], ["transformer_2", "transformer"]),
        (["mine", "Wan2.2-I2V-A14B-HighNoise-Q4_0"], ["transformer_2", "transformer"]),
        (["wan2.2_t2v_low_noise_14B"], ["transformer_2"]),
    ],
)
def test_the_files_of_two_experts_are_assigned_by_their_names(names, targets, folder, tmp_path):
    weights = folder("wan22") / "transformer/diffusion_pytorch_model.safetensors"
    files = [str(shutil.copy(weights, tmp_path / f"{name}.safetensors")) for name in names]
    found = open_model(dict(model_path=folder("wan22"), transformer_weights_path=files)).checkpoint.replacements
    assert {name: each.source for name, each in found.sources.items()} == dict(zip(targets, files, strict=True))


def test_a_checkpoint_of_unknown_origin_asks_for_its_base_model(tmp_path):
    with pytest.raises(RequestError, match="base_model: is needed"):
        load(write(tmp_path / "x.safetensors", {"layer.weight": torch.ones(2, 2)}))


LAYER = "blocks.0.self_attn.q"
CODES = {f"{LAYER}.weight": torch.ones(32, 32, dtype=torch.int8), f"{LAYER}.weight_scale": torch.ones(32, 1)}


def int8(**description):
    return CODES | {f"{LAYER}.comfy_quant": described(**dict(format="int8_tensorwise") | description)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vace_blocks.0.proj.weight": torch.ones(2, 2)}, r"vace_blocks\.0\.proj\.weight fits no layer"),
        ({f"{LAYER}.weight_scale": torch.ones(())}, r"q\.weight_scale fits no layer"),
        ({f"{LAYER}.weight": torch.ones(32, 16)}, r"the shape \[32, 16\], where the config has \[32, 32\]"),
        (CODES, "is int8, and no comfy_quant says how"),
        (int8(format="int8_blockwise"), "is in the format int8_blockwise, and the supported ones are"),
        (int8(smoothing=0.5), "has smoothing: 0.5, which is not understood"),
        (int8(format="float8_e4m3fn"), "is int8 of the shape .*, which is not float8_e4m3fn"),
        (without(int8(), "scale"), "has no weight_scale"),
        (int8() | {f"{LAYER}.weight_scale": torch.ones(16, 1)}, r"weight_scale has the shape \[16, 1\]"),
        (int8() | {f"{LAYER}.weight_scale": torch.full((32, 1), torch.nan)}, "weight_scale is not finite"),
        (int8() | {f"{LAYER}.weight_zeros": torch.ones(32)}, "weight_zeros fits no layer"),
        (int8(convrot=True, convrot_groupsize=256), "not valid int8_tensorwise"),
        (int8() | {f"{LAYER}.comfy_quant": torch.ones(3, dtype=torch.uint8)}, "is not a JSON object"),
        ({"absent.comfy_quant": described(format="nvfp4")}, "describes the quantization of absent"),
    ],
)
def test_a_tensor_that_is_not_understood_is_named(change, message, folder, tmp_path):
    state = original_names.WAN(read(folder("wan21") / "transformer/diffusion_pytorch_model.safetensors"))
    with pytest.raises(ModelError, match=message):
        load(folder("wan21"), transformer_weights_path=write(tmp_path / "x.safetensors", state | change))


def test_a_file_in_the_wrong_place_or_truncated_is_refused(folder, tmp_path, no_weights):
    vae = folder("flux") / "vae/diffusion_pytorch_model.safetensors"
    with pytest.raises(ModelError, match=r"cannot load .* as the text_encoder"):
        load(folder("flux"), text_encoder_path=vae)
    (tmp_path / "x.safetensors").write_bytes(vae.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"cannot read .*x\.safetensors"):
        load(folder("flux"), vae_path=tmp_path / "x.safetensors")
    clip = folder("flux") / "text_encoder/model.safetensors"
    with pytest.raises(ModelError, match="are both the text_encoder"):
        load(folder("flux"), text_encoder_path=[clip, shutil.copy(clip, tmp_path)])


def test_a_stray_tensor_of_a_checkpoint_is_refused(folder, tmp_path, no_weights):
    state = all_in_one(own_pipeline(folder("sdxl"))) | {"control_model.weight": torch.ones(2)}
    with pytest.raises(ModelError, match=r"control_model\.weight belongs to no component"):
        load(write(tmp_path / "x.safetensors", state), base_model=folder("sdxl"))


@pytest.mark.parametrize("as_file", [False, True])
def test_writing_over_the_weights_does_not_change_a_running_model(as_file, folder, tmp_path):
    model = shutil.copytree(folder("flux"), tmp_path / "model")
    file = model / "transformer/diffusion_pytorch_model.safetensors"
    with load(model, transformer_weights_path=file if as_file else None) as engine:
        before = made(engine, "flux")
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
        assert same(made(engine, "flux"), before)


def test_a_folder_with_only_a_variant_loads_it(folder, tmp_path):
    own_pipeline(folder("sd")).to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    with load(tmp_path) as engine:
        assert psnr(made(engine, "sd"), output_of(own_pipeline(tmp_path, variant="fp16"), "sd")) > 60


def test_a_scheduler_with_no_folder_is_the_pipelines_own(tmp_path):
    torch.manual_seed(0)
    sizes = dict(channels=8, c_mults=[1, 2], strides=[2], latent_dim=8, encoder_latent_dim=16, downsampling_ratio=4)
    pipe = diffusers.LongCatAudioDiTPipeline(
        diffusers.LongCatAudioDiTVae(**sizes, sample_rate=8000),
        transformers.UMT5EncoderModel(transformers.UMT5Config(**tiny.text.t5().config.to_diff_dict())).eval(),
        tiny.text.tokenizer(),
        diffusers.LongCatAudioDiTTransformer(64, 1, 2, tiny.WIDTH, latent_dim=8),
    )
    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert not (tmp_path / "scheduler").exists()
    call = dict(prompt="a bell", audio_duration_s=0.02, num_inference_steps=2)
    (expected,) = pipe(generator=torch.Generator().manual_seed(1), **call).audios
    with load(tmp_path) as engine:
        np.testing.assert_allclose(engine.generate(seed=1, diffusers_kwargs=call).audio[0], expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
def test_a_plan_identifies_a_file_by_its_content(folder, tmp_path):
    def processor(file):
        return open_model(dict(model_path="demo", transformer_weights_path=file)).admit

    state = own_pipeline(folder("demo")).transformer.state_dict()
    file = write(tmp_path / "a.safetensors", state)
    request = dict(prompt="a ring", num_inference_steps=8, height=32, width=32, true_cfg_scale=1)
    with load("demo", transformer_weights_path=file) as engine:
        plan = quick_plan(engine, **request | dict(prompt=["a ring", "a cross"]))
    assert processor(shutil.copy(file, tmp_path / "renamed.safetensors"))(request | dict(cache_plan=plan))

    released = plan.model_dump(mode="json")
    name_and_size = json.dumps([["a.safetensors", [file.stat().st_size]]])
    released["fitted_for"]["fingerprint"] = hashlib.sha256(name_and_size.encode()).hexdigest()[:16]
    assert processor(file)(request | dict(cache_plan=released))

    write(file, state | {"proj_out.weight": -state["proj_out.weight"]})
    with pytest.raises(RequestError, match="has other weights"):
        processor(file)(request | dict(cache_plan=plan))
