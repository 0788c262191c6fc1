"""The adapter for Bagel."""

import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from PIL import Image
from safetensors.torch import load_file

from impasto.errors import RequestError
from impasto.external.api import ExternalModel, Pictures, Setup
from impasto.external.builtin.common import Denoiser, check_choice, check_number, patched, refuse_unless, require_cuda

_MAX_SIDE = 1024  # the limit of its position embedding table
# The upstream demo's defaults: the image CFG scale, the noise level at which CFG ends, and the renormalization type.
_FOR_TEXT = 1.5, 0.4, "global"
_FOR_EDITS = 2.0, 0.0, "text_channel"


class Bagel(ExternalModel):
    """Runs Bagel through its upstream inferencer, but with its own sampling loop: upstream's has no scheduler."""

    # Without tokenizer_config.json the tokenizer still loads, but gives the image boundary tokens the wrong ids.
    files = (
        *("ema.safetensors", "ae.safetensors", "vit_config.json"),
        *("vocab.json", "merges.txt", "tokenizer_config.json"),
    )
    hub_id = "ByteDance-Seed/BAGEL-7B-MoT"
    code_file = "modeling/bagel/bagel.py"
    code_source = "github.com/ByteDance-Seed/Bagel"
    requires = ("transformers==4.49.*",)
    precisions = ("bf16",)
    size_step = 16

    @classmethod
    def recognizes(cls, folder: Path) -> bool:
        return (folder / "llm_config.json").is_file()

    def __init__(self, setup: Setup) -> None:
        require_cuda(setup.device, "Bagel")
        vae, vae_config = import_module("modeling.autoencoder").load_ae(None)
        self.model = _loaded(_empty_model(setup.folder, vae_config), setup.folder / "ema.safetensors", setup.dtype)
        self.model.to(setup.device)
        self.vae = _loaded(vae, setup.folder / "ae.safetensors", torch.float32).to(setup.device)
        for name in filter(lambda name: name.startswith("prepare_"), dir(type(self.model))):
            vars(self.model)[name] = functools.partial(_on_device, getattr(self.model, name), setup.device)
        stack = self.model.language_model.model
        stack.enable_taylorseer = False
        self.denoiser, self.blocks = Denoiser(stack, "packed_query_sequence"), stack.layers

        tokenizer = import_module("modeling.qwen2").Qwen2Tokenizer.from_pretrained(setup.folder)
        tokenizer, special_tokens, _ = import_module("data.data_utils").add_special_tokens(tokenizer)
        transform = import_module("data.transforms").ImageTransform
        self._inferencer = import_module("inferencer").InterleaveInferencer(
            self.model, self.vae, tokenizer, transform(_MAX_SIDE, 512, 16), transform(980, 224, 14), special_tokens
        )

    def __call__(
        self,
        prompt: str,
        generator: torch.Generator,
        image: Image.Image | list[Image.Image] | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = 49,
        guidance_scale: float = 4.0,
        flow_shift: float = 3.0,
        cfg_img_scale: float | None = None,
        cfg_interval: list[float] | None = None,
        cfg_renorm_type: str | None = None,
        cfg_renorm_min: float | None = None,
        think: bool = False,
        max_think_tokens: int | None = None,
    ) -> Pictures:
        images = [image] if isinstance(image, Image.Image) else image or []
        if generator.device.type != "cpu":
            raise RequestError("Bagel draws its noise on the CPU; drop it", "generator_device")
        for field, side in (("height", height), ("width", width)):
            if (side or 0) > _MAX_SIDE:
                raise RequestError(f"is over Bagel's limit of {_MAX_SIDE}; lower it", field)
        guidance = _guidance(bool(images), guidance_scale, cfg_img_scale, cfg_interval, cfg_renorm_type)
        check_choice("think", think, (True, False))
        refuse_unless(think, "think is true", max_think_tokens=max_think_tokens)
        options = {"cfg_interval": cfg_interval, "cfg_renorm_type": cfg_renorm_type, "cfg_renorm_min": cfg_renorm_min}
        refuse_unless(guidance_scale > 1, "guidance_scale is above 1", **options)
        cfg_renorm_min = 0.0 if cfg_renorm_min is None else cfg_renorm_min
        max_think_tokens = 1024 if max_think_tokens is None else max_think_tokens
        check_number("cfg_renorm_min", cfg_renorm_min, 0, 1)
        check_number("max_think_tokens", max_think_tokens, 1, 8192, whole=True)

        model = patched(self.model, language_model=patched(self.model.language_model, forward_inference=self._forward))
        vars(model)["generate_image"] = functools.partial(self._sample, model)
        inferencer = patched(self._inferencer, model=model)
        gen_image = inferencer.gen_image  # upstream passes it the last input image's size, if there is one
        inferencer.gen_image = lambda size, *args, **kwargs: gen_image(
            (height or size[0], width or size[1]), *args, **kwargs
        )
        # The upstream code uses the global generators, whose state the engine keeps separately for each run.
        torch.manual_seed(generator.initial_seed())
        torch.set_rng_state(generator.get_state())
        outputs = inferencer.interleave_inference(
            [*images, prompt],
            think=think,
            max_think_token_n=max_think_tokens,
            num_timesteps=num_inference_steps + 1,  # upstream counts the final noise level too
            timestep_shift=flow_shift,
            cfg_renorm_min=cfg_renorm_min,
            **guidance,
        )
        return Pictures(outputs[-1:])

    def _forward(self, **inputs: object) -> object:
        """Send denoising, which only reads the KV cache, to `denoiser`. Prefill and text decoding run directly."""
        if inputs["update_past_key_values"]:
            self.pause()
            return self.model.language_model.forward_inference(**inputs)
        return SimpleNamespace(packed_query_sequence=self.denoiser(**inputs))

    def _sample(
        self,
        model: Any,
        packed_init_noises: torch.Tensor,
        num_timesteps: int,
        timestep_shift: float,
        cfg_interval: list[float],
        enable_taylorseer: bool,
        **inputs: object,
    ) -> list[torch.Tensor]:
        scheduler, latent = self.follow(_Euler(num_timesteps, timestep_shift)), packed_init_noises
        for level in scheduler.timesteps:
            off = {} if cfg_interval[0] < level <= cfg_interval[1] else {"cfg_text_scale": 1.0, "cfg_img_scale": 1.0}
            velocity = model._forward_flow(latent, level.repeat(len(latent)).to(latent.device), **inputs | off)
            latent = scheduler.step(velocity, level, latent)[0]
        return [latent]


class _Euler:
    """A minimal flow-matching Euler scheduler with the upstream timestep shift."""

    def __init__(self, points: int, shift: float) -> None:
        even = torch.linspace(1, 0, points)
        self._levels = shift * even / (1 + (shift - 1) * even)
        self.timesteps = self._levels[:-1]
        self._done = 0

    def step(self, velocity: torch.Tensor, timestep: torch.Tensor, sample: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the next latent, and the predicted clean latent."""
        self._done += 1
        return sample - velocity * (timestep - self._levels[self._done]), sample - velocity * timestep


def _guidance(
    edits: bool, text_scale: float, image_scale: float | None, interval: list[float] | None, renorm: str | None
) -> dict[str, object]:
    """Validate the CFG options, and return them with defaults under their upstream names."""
    default_image_scale, start, default_renorm = _FOR_EDITS if edits else _FOR_TEXT
    if image_scale is not None:
        check_number("cfg_img_scale", image_scale, 1, 1000)
        refuse_unless(text_scale > 1 or image_scale == 1, "guidance_scale is above 1", cfg_img_scale=image_scale)
    interval = [start, 1.0] if interval is None else interval
    if not isinstance(interval, list | tuple) or len(interval) != 2:
        raise RequestError("cfg_interval should be two noise levels, like [0.4, 1]", "diffusers_kwargs")
    check_number("the start of cfg_interval", interval[0], 0, 1)
    check_number("the end of cfg_interval", interval[1], interval[0], 1)
    renorm = default_renorm if renorm is None else renorm
    check_choice("cfg_renorm_type", renorm, ("global", "channel", "text_channel"))
    # Without text CFG, the upstream code would compute the image branch and then discard it.
    image_scale = (image_scale or default_image_scale) if text_scale > 1 else 1.0
    return dict(cfg_text_scale=text_scale, cfg_img_scale=image_scale, cfg_interval=interval, cfg_renorm_type=renorm)


def _empty_model(folder: Path, vae_config: object) -> Any:
    """Build the model without weights, adding the settings that the released config files leave out."""
    code = import_module("modeling.bagel")
    llm = code.Qwen2Config.from_json_file(folder / "llm_config.json")
    llm.update({"layer_module": "Qwen2MoTDecoderLayer", "qk_norm": True, "tie_word_embeddings": False})
    vit = code.SiglipVisionConfig.from_json_file(folder / "vit_config.json")
    vit.update({"num_hidden_layers": vit.num_hidden_layers - 1, "rope": False})
    config = code.BagelConfig(llm_config=llm, vit_config=vit, vae_config=vae_config, max_latent_size=_MAX_SIDE // 16)
    with init_empty_weights():
        vision_model = code.SiglipVisionModel(vit)
        vision_model.vision_model.embeddings.convert_conv2d_to_linear(vit, meta=True)
        return code.Bagel(code.Qwen2ForCausalLM(llm), vision_model, config)


def _loaded(module: Any, file: Path, dtype: torch.dtype) -> Any:
    weights = {key: weight.to(dtype) for key, weight in load_file(file).items()}
    if missing := module.load_state_dict(weights, strict=False, assign=True).missing_keys:
        raise ValueError(f"{file.name} lacks {missing[0]}")
    return module.eval().requires_grad_(False)


def _on_device(prepare: Callable[..., object], device: torch.device, /, *args: object, **kwargs: object) -> object:
    return send_to_device(prepare(*args, **kwargs), device)
