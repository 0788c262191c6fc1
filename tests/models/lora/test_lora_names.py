"""LoRAs trained on a model's original implementation, with its layer names, fused layers and row order."""

import dataclasses

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

import original_names
from loading import load
from lora_files import AI_TOOLKIT, COMFYUI, DIFFSYNTH, KOHYA, Trainer, assert_as_merged, denoiser_of, fresh, save
from original_names import Naming

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

NAMINGS = {family: naming for family, naming in original_names.DENOISERS.items() if naming.renames} | {
    "anima": original_names.ANIMA,
    "longcat": original_names.LONGCAT,
    "ltx2": original_names.LTX2,
    "ltx23": original_names.LTX2,
    "sd3": original_names.SD3,
    "sdxl": original_names.SDXL,
}


def assert_applied(family, folder, pipe, files, **options):
    with load(folder(family)) as engine:
        assert_as_merged(engine, family, pipe, lora_path=files, **options)


@pytest.mark.long
@pytest.mark.parametrize("family", NAMINGS)
def test_every_layer_under_its_original_name(family, folder, tmp_path):
    pipe, naming = fresh(folder(family), family), NAMINGS[family]
    own = dict(denoiser_of(pipe).named_parameters())
    state = naming(denoiser_of(pipe).state_dict())
    trained = {key: state[key] for key in naming(own)}  # without buffers
    trainers = (dataclasses.replace(KOHYA, dora_axis=int(family == "flux")), COMFYUI, AI_TOOLKIT)
    files = [save(tmp_path / f"{number}.safetensors", each.train(trained)) for number, each in enumerate(trainers)]
    naming.restore(denoiser_of(pipe), state)
    assert_applied(family, folder, pipe, files, lora_target=["unet" if family == "sdxl" else "transformer"] * 3)


@pytest.mark.parametrize("family", ["anima", "ltx2", "sd3"])
def test_the_names_here_are_those_that_diffusers_converts(family, folder):
    denoiser = fresh(folder(family), family).transformer
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(denoiser).__name__]["checkpoint_mapping_fn"]
    torch.testing.assert_close(convert(NAMINGS[family](denoiser.state_dict())), denoiser.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["LoKr", "LoHa"])
def test_lokr_and_loha_of_fused_layers(kind, folder, tmp_path):
    """A block of the Kronecker product straddles two of diffusers' layers."""
    pipe, tensors = fresh(folder("flux"), "flux"), {}
    state = original_names.FLUX(pipe.transformer.state_dict())
    for key, weight in state.items():
        if not key.endswith(("qkv.weight", "linear1.weight", "adaLN_modulation.1.weight")):
            continue
        outputs, inputs = weight.shape
        if kind == "LoKr":
            factors = dict(lokr_w1=torch.randn(4, 2), lokr_w2=0.1 * torch.randn(outputs // 4, inputs // 2))
            weight += torch.kron(*factors.values())
        else:
            shapes = dict(a=(outputs, 2), b=(2, inputs))
            factors = {f"hada_w{n}_{side}": 0.5 * torch.randn(shape) for n in "12" for side, shape in shapes.items()}
            weight += (factors["hada_w1_a"] @ factors["hada_w1_b"]) * (factors["hada_w2_a"] @ factors["hada_w2_b"])
        tensors |= {f"diffusion_model.{key.removesuffix('weight')}{role}": each for role, each in factors.items()}
    original_names.FLUX.restore(pipe.transformer, state)
    assert_applied("flux", folder, pipe, save(tmp_path / "x.safetensors", tensors))


@pytest.mark.parametrize(
    ("family", "component", "renames"),
    [
        ("anima", "text_conditioner", [("^", "diffusion_model.llm_adapter.")]),
        (
            "ltx23",
            "connectors",
            [
                (r"^(\w+)_connector", r"diffusion_model.\1_embeddings_connector"),
                (r"transformer_blocks", "transformer_1d_blocks"),
                (r"norm_([qk])\b", r"\1_norm"),
                (r"^(\w+)_text_proj_in", r"text_embedding_projection.\1_aggregate_embed"),
            ],
        ),
    ],
    ids=["anima", "ltx23"],
)
def test_a_part_of_the_original_denoiser_that_is_a_component_here(family, component, renames, folder, tmp_path):
    pipe, naming = fresh(folder(family), family), Naming(renames)
    state = naming(getattr(pipe, component).state_dict())
    tensors = Trainer("", diffs=True).train(state) | AI_TOOLKIT.merge(pipe.transformer, "to_v")
    naming.restore(getattr(pipe, component), state)
    assert_applied(family, folder, pipe, save(tmp_path / "x.safetensors", tensors))


def test_diffsynth_interleaves_the_heads_of_minimax_h3(folder, tmp_path):
    pipe = fresh(folder("minimax-h3"), "minimax-h3")
    state = original_names.MINIMAX_H3(pipe.transformer.state_dict())
    tensors = DIFFSYNTH.train(state)
    heads = pipe.transformer.config.num_attention_heads
    for key in [key for key in tensors if "qkv_proj.lora_B" in key]:
        tensors[key] = tensors[key].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
    original_names.MINIMAX_H3.restore(pipe.transformer, state)
    assert heads > 1
    assert_applied("minimax-h3", folder, pipe, save(tmp_path / "x.safetensors", tensors), lora_target="transformer")


def test_names_that_only_the_pipelines_loader_knows(folder, tmp_path):
    """XLabs' names. The alpha and the order of a fused layer's rows must survive the loader."""
    pipe = fresh(folder("flux"), "flux")
    state = original_names.FLUX(pipe.transformer.state_dict())
    rename = Naming([(r"img_attn\.(\w+)", r"processor.\1_lora1"), (r"txt_attn\.(\w+)", r"processor.\1_lora2")])
    trained = rename({key: weight for key, weight in state.items() if "_attn.qkv" in key or "_attn.proj" in key})
    tensors = Trainer("", "down.weight", "up.weight", alpha=1.0, strength=1.0).train(trained)
    original_names.FLUX.restore(pipe.transformer, state)
    assert_applied("flux", folder, pipe, save(tmp_path / "x.safetensors", tensors))


def test_a_layer_under_two_names_is_changed_once(folder, tmp_path):
    pipe = fresh(folder("wan21"), "wan21")
    tensors = Trainer("transformer.", strength=1.0).merge(pipe.transformer, "to_v")
    again = {key.replace("transformer.", "diffusion_model."): each for key, each in original_names.WAN(tensors).items()}
    assert_applied("wan21", folder, pipe, save(tmp_path / "x.safetensors", tensors | again))


def test_an_extracted_lora_with_modulation_keys_and_zeros_for_layers_that_the_model_lacks(folder, tmp_path):
    pipe = fresh(folder("wan21"), "wan21")
    state = original_names.WAN(pipe.transformer.state_dict())
    tensors = {key.replace(".modulation.diff", ".diff_m"): each for key, each in COMFYUI.train(state).items()}
    tensors["diffusion_model.blocks.0.cross_attn.norm_k_img.diff"] = torch.zeros(8)
    original_names.WAN.restore(pipe.transformer, state)
    assert "diffusion_model.head.diff_m" in tensors
    assert_applied("wan21", folder, pipe, save(tmp_path / "x.safetensors", tensors))
