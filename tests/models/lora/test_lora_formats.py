"""A LoRA file of any trainer gives the output of stock diffusers with the change merged, or is refused by name."""

import dataclasses
import json

import lycoris
import peft
import pytest
import torch

from impasto import RequestError

import tiny
from helpers import arrays, same
from loading import load
from lora_files import (
    AI_TOOLKIT,
    COMFYUI,
    DIFFSYNTH,
    DIFFUSERS,
    KOHYA,
    ONETRAINER,
    RANK,
    Trainer,
    assert_as_merged,
    decibels,
    denoiser_of,
    expected,
    fresh,
    generate,
    peft_trained,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

# Every other family has the same denoiser class as one of these.
FAMILIES = [name for name in tiny.ALL_CALLS if "-" not in name and name != "wan22"] + ["minimax-h3"]
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


@pytest.fixture(scope="module")
def engine(folder):
    """An engine for a family, one at a time. It is not the session's, since a LoRA leaves its layers wrapped."""
    loaded = {}

    def get(family):
        if family not in loaded:
            for old in list(loaded):
                loaded.pop(old).close()
            loaded[family] = load(folder(family))
        return loaded[family]

    yield get
    for last in loaded.values():
        last.close()


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_every_kind_at_once(family, engine, folder, tmp_path):
    pipe = fresh(folder(family), family)
    denoiser = denoiser_of(pipe)
    files = [save(tmp_path / "dora.safetensors", ONETRAINER.merge(denoiser))]
    files += [save(tmp_path / f"{n}.safetensors", each.merge(denoiser)) for n, each in enumerate((KOHYA, COMFYUI))]
    layers = [name for name, layer in denoiser.named_modules() if type(layer) is torch.nn.Linear]
    for config in (peft.LoraConfig(r=4, lora_alpha=1), peft.LoKrConfig(r=2, alpha=1), peft.LoHaConfig(r=2, alpha=1)):
        with peft_trained(denoiser, dataclasses.replace(config, target_modules=layers)) as model:
            model.save_pretrained(file := tmp_path / config.peft_type.value)
        files.append(file)
    target = "unet" if family in tiny.UNETS else "transformer"  # MiniMax-H3 has a second one
    assert_as_merged(engine(family), family, pipe, lora_path=files, lora_target=[target] * len(files))


PEFT = {
    "alpha": peft.LoraConfig(r=8, lora_alpha=2),
    "rsLoRA": peft.LoraConfig(r=8, lora_alpha=2, use_rslora=True),
    "patterns": peft.LoraConfig(r=8, lora_alpha=2, rank_pattern={"to_v": 2}, alpha_pattern={"attn1.to_k": 16}),
    "bias": peft.LoraConfig(r=4, lora_alpha=2, lora_bias=True, target_modules=["to_out.0", "conv1"]),
    "DoRA": peft.LoraConfig(r=4, lora_alpha=2, use_dora=True),
    "LoKr": peft.LoKrConfig(r=2, alpha=1),
    "LoKr of whole factors": peft.LoKrConfig(r=64, alpha=32),
    "LoKr of products": peft.LoKrConfig(r=1, alpha=3, decompose_both=True, use_effective_conv2d=True),
    "LoHa": peft.LoHaConfig(r=2, alpha=4),
    "LoHa with cores": peft.LoHaConfig(r=2, alpha=4, use_effective_conv2d=True),
}


@pytest.mark.parametrize("kind", PEFT)
def test_a_folder_that_peft_saved(kind, engine, folder, tmp_path):
    pipe, config = fresh(folder("sd"), "sd"), PEFT[kind]
    config = dataclasses.replace(config, target_modules=config.target_modules or [*ATTENTION, "conv1", "proj_in"])
    with peft_trained(pipe.unet, config) as model:
        model.save_pretrained(tmp_path)
    assert_as_merged(engine("sd"), "sd", pipe, lora_path=tmp_path)


def test_a_folder_that_peft_saved_for_a_text_encoder(engine, folder, tmp_path):
    pipe = fresh(folder("sd"), "sd")
    config = peft.LoraConfig(r=2, lora_alpha=6, use_dora=True, target_modules=["token_embedding", "v_proj"])
    with peft_trained(pipe.text_encoder, config) as model:
        model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_as_merged(engine("sd"), "sd", pipe, lora_path=tmp_path)


def test_peft_settings_that_are_written_again_are_read_again(engine, folder, tmp_path):
    with peft_trained(
        fresh(folder("sd"), "sd").unet, peft.LoraConfig(r=2, lora_alpha=2, target_modules=ATTENTION)
    ) as m:
        m.save_pretrained(tmp_path)
    half = arrays(generate(engine("sd"), "sd", lora_path=tmp_path, lora_scale=0.5))
    settings = tmp_path / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": 1}))
    assert decibels(arrays(generate(engine("sd"), "sd", lora_path=tmp_path)), half) > 60


LYCORIS = {
    "LoCon": dict(algo="locon", train_norm=True),
    "LoCon with cores": dict(algo="locon", use_tucker=True),
    "DoRA": dict(algo="locon", dora_wd=True),
    "DoRA by input": dict(algo="locon", dora_wd=True, wd_on_output=False),
    "LoHa": dict(algo="loha"),
    "LoHa with cores and DoRA": dict(algo="loha", use_tucker=True, dora_wd=True),
    "LoKr": dict(algo="lokr", factor=4),
    "LoKr of whole factors": dict(algo="lokr", full_matrix=True),
    "LoKr with cores and DoRA": dict(algo="lokr", factor=2, use_tucker=True, decompose_both=True, dora_wd=True),
}


@pytest.mark.parametrize("kind", LYCORIS)
def test_a_file_that_lycoris_saved(kind, engine, folder, tmp_path):
    """The reference is the network as it runs in training."""
    pipe = fresh(folder("sd"), "sd")
    network = lycoris.create_lycoris(pipe.unet, linear_dim=2, linear_alpha=1, **LYCORIS[kind])
    network.apply_to()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.save_weights(file := str(tmp_path / "x.safetensors"), torch.float32, None)
    right = expected(pipe, "sd")
    assert decibels(arrays(generate(engine("sd"), "sd", lora_path=file)), right) > 60
    assert decibels(arrays(generate(engine("sd"), "sd")), right) < 40


@pytest.mark.parametrize("trainer", [KOHYA, COMFYUI, AI_TOOLKIT, DIFFSYNTH, ONETRAINER, DIFFUSERS], ids=repr)
def test_a_trainers_keys(trainer, engine, folder, tmp_path):
    pipe = fresh(folder("flux"), "flux")
    file = save(tmp_path / "x.safetensors", trainer.merge(pipe.transformer))
    assert_as_merged(engine("flux"), "flux", pipe, lora_path=file)


HEADERS = {
    "kohya": (Trainer("lora_unet_", dots="_"), dict(ss_network_alpha="1.5", ss_network_dim=str(RANK)), 0.5),
    "alpha and rank": (AI_TOOLKIT, dict(lora_alpha="64", lora_rank="32"), 2),
    "alpha": (DIFFUSERS, dict(alpha="6"), 2),
    "PEFT's settings": (DIFFSYNTH, dict(lora_config=json.dumps(dict(r=RANK, lora_alpha=12))), 4),
    "keys come first": (KOHYA, dict(ss_network_alpha="9"), None),
    "converted from kohya": (DIFFUSERS, dict(ss_network_alpha="9"), 1),
    "no number": (Trainer("lora_unet_", dots="_"), dict(ss_network_alpha="Dynamic"), 1),
}


@pytest.mark.parametrize("case", HEADERS)
def test_alpha_in_the_header(case, engine, folder, tmp_path):
    pipe, (trainer, header, factor) = fresh(folder("flux"), "flux"), HEADERS[case]
    file = save(tmp_path / "x.safetensors", trainer.merge(pipe.transformer, factor=factor), **header)
    assert_as_merged(engine("flux"), "flux", pipe, lora_path=file)


def test_a_file_that_diffusers_saved_with_an_alpha_for_each_component(engine, folder, tmp_path):
    pipe, saved = fresh(folder("flux"), "flux"), {}
    for name, alpha, layers in (("transformer", 1, ATTENTION), ("text_encoder", 12, ["q_proj", "v_proj"])):
        config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=layers)
        with peft_trained(getattr(pipe, name), config):
            saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipe, name))
            saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights(tmp_path, **saved)
    assert_as_merged(engine("flux"), "flux", pipe, lora_path=tmp_path)


@pytest.mark.parametrize("scale", [0.4, -0.5])
def test_a_doras_scale_moves_the_weights_towards_the_trained_ones(scale, engine, folder, tmp_path):
    pipe = fresh(folder("flux"), "flux")
    before = {key: weight.clone() for key, weight in pipe.transformer.state_dict().items()}
    file = save(tmp_path / "x.safetensors", dataclasses.replace(KOHYA, dora_axis=0).merge(pipe.transformer))
    pipe.transformer.load_state_dict({k: before[k].lerp(w, scale) for k, w in pipe.transformer.state_dict().items()})
    assert_as_merged(engine("flux"), "flux", pipe, lora_path=file, lora_scale=scale)


ENCODERS = {
    "kohya": ("flux", "_", dict(text_encoder="lora_te1_text_model_", text_encoder_2="lora_te3_")),
    "OneTrainer": ("flux", "_", dict(text_encoder="lora_te1_text_model_", text_encoder_2="lora_te2_")),
    "ComfyUI": (
        "flux",
        ".",
        dict(text_encoder="text_encoders.clip_l.transformer.", text_encoder_2="text_encoders.t5xxl.transformer."),
    ),
    "two CLIPs": ("sdxl", "_", dict(text_encoder="lora_te1_text_model_", text_encoder_2="lora_te2_")),
}


@pytest.mark.parametrize("case", ENCODERS)
def test_text_encoders(case, engine, folder, tmp_path):
    family, dots, prefixes = ENCODERS[case]
    pipe, tensors = fresh(folder(family), family), {}
    for name, prefix in prefixes.items():
        tensors |= Trainer(prefix, alpha=1.0, dots=dots).merge(getattr(pipe, name), ("_proj", "fc1", ".v", ".o", "wo"))
    assert_as_merged(engine(family), family, pipe, lora_path=save(tmp_path / "x.safetensors", tensors))


Q = "transformer.transformer_blocks.0.attn.to_q"
FINE = {f"{Q}.lora_A.weight": torch.ones(2, 32), f"{Q}.lora_B.weight": torch.ones(32, 2)}
K = Q.replace("to_q", "to_k")
REFUSED = {
    "oft_blocks is from an OFT": {f"{K}.oft_blocks": torch.ones(2, 4, 4)},
    "a1.weight is from a GLoRA": {f"{K}.a1.weight": torch.ones(2, 32)},
    "bundle_emb.fox.clip_l is from a bundled embedding": {"bundle_emb.fox.clip_l": torch.ones(1, 32)},
    "to_k.weight is from a set of whole weights": {f"{K}.weight": torch.ones(32, 32)},
    "to_k.mystery is not a tensor of a LoRA": {f"{K}.mystery": torch.ones(1)},
    "no layer transformer.transformer_blocks.9.attn.to_q": {k.replace(".0.", ".9."): t for k, t in FINE.items()},
    "to_k lacks its down": {f"{K}.lora_B.weight": torch.ones(32, 2)},
    "to_k lacks its lokr_w2_a": {f"{K}.lokr_w1": torch.ones(4, 4)},
    "to_k.alpha does not go with": {f"{K}.alpha": torch.tensor(1.0)},
    "to_k.dora_scale does not go with": {f"{K}.dora_scale": torch.ones(32, 1)},
    "to_q.diff does not go with": {f"{Q}.diff": torch.ones(32, 32)},
    "two values for one tensor": {f"{Q}.lora_down.weight": torch.ones(2, 32)},
    "two different updates of one layer": {"lora_unet_transformer_blocks_0_attn_to_q.diff": torch.eye(32)},
    "ranks 3 and 2": {f"{Q}.lora_B.weight": torch.ones(32, 3)},
    "to_q has 8 outputs, and the model's layer has 32": {f"{Q}.lora_B.weight": torch.ones(8, 2)},
    "to_q has 8 inputs, and the model's layer has 32": {f"{Q}.lora_A.weight": torch.ones(2, 8)},
    "to_q has a DoRA magnitude of shape": {f"{Q}.dora_scale": torch.ones(5, 1)},
    "to_q do not go together": {f"{Q}.alpha": torch.ones(2)},
    "norm_q changes a bias": {f"{Q.replace('to_q', 'norm_q')}.diff_b": torch.ones(16)},
    "lora_A.weight is empty, or holds NaN": {f"{Q}.lora_A.weight": torch.full((2, 32), torch.nan)},
    "lora_A.weight holds torch.int8": {f"{Q}.lora_A.weight": torch.ones(2, 32, dtype=torch.int8)},
}


def test_one_tensor_that_cannot_be_applied_refuses_the_file(engine, tmp_path):
    flux = engine("flux")
    base = arrays(generate(flux, "flux"))
    assert not same(arrays(generate(flux, "flux", lora_path=save(tmp_path / "fine.safetensors", FINE))), base)
    for number, (message, tensors) in enumerate(REFUSED.items()):
        with pytest.raises(RequestError, match=f"lora_path: .*{number}.safetensors.*{message}"):
            generate(flux, "flux", lora_path=save(tmp_path / f"{number}.safetensors", FINE | tensors))
    assert same(arrays(generate(flux, "flux")), base)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"init_lora_weights": "pissa"}', "init_lora_weights is pissa"),
        ('{"peft_type": "ADALORA"}', "peft_type is ADALORA"),
        ('{"r": 2, "lora_alpha": "much"}', "no alpha and rank"),
        ("[1", "adapter_config.json is not a JSON object"),
    ],
)
def test_peft_settings_that_cannot_be_applied(settings, message, engine, tmp_path):
    save(tmp_path / "adapter_model.safetensors", FINE)
    (tmp_path / "adapter_config.json").write_text(settings)
    with pytest.raises(RequestError, match=message):
        generate(engine("flux"), "flux", lora_path=tmp_path)
