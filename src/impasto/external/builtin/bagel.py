"""Bagel, through its makers' own inferencer. Only the loop of steps is ours, as theirs has no scheduler to follow."""

import functools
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
from impasto.external.builtin.common import OneField, altered, check_choice, check_number, refuse_unless, require_cuda

_MAX_SIDE = 1024  # its table of positions ends there
# The settings of the makers' demo: image guidance, the noise level at which guidance ends, and how it is rescaled.
_FOR_TEXT = 1.5, 0.4, "global"
_FOR_EDITS = 2.0, 0.0, "text_channel"


class Bagel(ExternalModel):
    # Without tokenizer_config.json the tokenizer still loads, and gives the marks around an image the wrong ids.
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
        self.model = _filled(_empty_model(setup.folder, vae_config), setup.folder / "ema.safetensors", setup.dtype)
        self.model.to(setup.device)
        self.vae = _filled(vae, setup.folder / "ae.safetensors", torch.float32).to(setup.device)
        for name in filter(lambda name: name.startswith("prepare_"), dir(type(self.model))):
            vars(self.model)[name] = functools.partial(_on_device, getattr(self.model, name), setup.device)
        stack = self.model.language_model.model
        stack.enable_taylorseer = False
        self.denoiser, self.blocks = OneField(stack, "packed_query_sequence"), stack.layers

        tokenizer = import_module("modeling.qwen2").Qwen2Tokenizer.from_pretrained(setup.folder)
        tokenizer, marks, _ = import_module("data.data_utils").add_special_tokens(tokenizer)
        transform = import_module("data.transforms").ImageTransform
        self._inferencer = import_module("inferencer").InterleaveInferencer(
            self.model, self.vae, tokenizer, transform(_MAX_SIDE, 512, 16), transform(980, 224, 14), marks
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
        pictures = [image] if isinstance(image, Image.Image) else image or []
        if generator.device.type != "cpu":
            raise RequestError("Bagel draws its noise on the CPU; drop it", "generator_device")
        for field, side in (("height", height), ("width", width)):
            if (side or 0) > _MAX_SIDE:
                raise RequestError(f"is over Bagel's limit of {_MAX_SIDE}; lower it", field)
        guidance = _guidance(bool(pictures), guidance_scale, cfg_img_scale, cfg_interval, cfg_renorm_type)
        check_choice("think", think, (True, False))
        refuse_unless(think, "think is true", max_think_tokens=max_think_tokens)
        shaping = {"cfg_interval": cfg_interval, "cfg_renorm_type": cfg_renorm_type, "cfg_renorm_min": cfg_renorm_min}
        refuse_unless(guidance_scale > 1, "guidance_scale is above 1", **shaping)
        cfg_renorm_min = 0.0 if cfg_renorm_min is None else cfg_renorm_min
        max_think_tokens = 1024 if max_think_tokens is None else max_think_tokens
        check_number("cfg_renorm_min", cfg_renorm_min, 0, 1)
        check_number("max_think_tokens", max_think_tokens, 1, 8192, whole=True)

        model = altered(self.model, language_model=altered(self.model.language_model, forward_inference=self._forward))
        vars(model)["generate_image"] = functools.partial(self._sample, model)
        inferencer = altered(self._inferencer, model=model)
        draw = inferencer.gen_image  # it is given the last image's size, if there is one
        inferencer.gen_image = lambda size, *args, **kwargs: draw(
            (height or size[0], width or size[1]), *args, **kwargs
        )
        # The code draws from the global generators, which are this run's own.
        torch.manual_seed(generator.initial_seed())
        torch.default_generator.set_state(generator.get_state())
        made = inferencer.interleave_inference(
            [*pictures, prompt],
            think=think,
            max_think_token_n=max_think_tokens,
            num_timesteps=num_inference_steps + 1,  # it counts the end too
            timestep_shift=flow_shift,
            cfg_renorm_min=cfg_renorm_min,
            **guidance,
        )
        return Pictures(made[-1:])

    def _forward(self, **inputs: Any) -> Any:
        """Text and input images are written into the KV cache. Denoising only reads it."""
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
        **inputs: Any,
    ) -> list[torch.Tensor]:
        scheduler, latent = self.follow(_Euler(num_timesteps, timestep_shift)), packed_init_noises
        for level in scheduler.timesteps:
            off = {} if cfg_interval[0] < level <= cfg_interval[1] else {"cfg_text_scale": 1.0, "cfg_img_scale": 1.0}
            velocity = model._forward_flow(latent, level.repeat(len(latent)).to(latent.device), **inputs | off)
            latent = scheduler.step(velocity, level, latent)[0]
        return [latent]


class _Euler:
    def __init__(self, points: int, shift: float) -> None:
        even = torch.linspace(1, 0, points)
        self._levels = shift * even / (1 + (shift - 1) * even)
        self.timesteps = self._levels[:-1]
        self._done = 0

    def step(self, velocity: torch.Tensor, timestep: torch.Tensor, sample: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The next latent, and a guess at the last."""
        self._done += 1
        return sample - velocity * (timestep - self._levels[self._done]), sample - velocity * timestep


def _guidance(edits: bool, text: float, picture: Any, interval: Any, rescaling: Any) -> dict[str, Any]:
    usual_image, start, usual_rescaling = _FOR_EDITS if edits else _FOR_TEXT
    if picture is not None:
        check_number("cfg_img_scale", picture, 1, 1000)
        refuse_unless(text > 1 or picture == 1, "guidance_scale is above 1", cfg_img_scale=picture)
    interval = [start, 1.0] if interval is None else interval
    if not isinstance(interval, list | tuple) or len(interval) != 2:
        raise RequestError("cfg_interval should be two noise levels, like [0.4, 1]", "diffusers_kwargs")
    check_number("the start of cfg_interval", interval[0], 0, 1)
    check_number("the end of cfg_interval", interval[1], interval[0], 1)
    rescaling = usual_rescaling if rescaling is None else rescaling
    check_choice("cfg_renorm_type", rescaling, ("global", "channel", "text_channel"))
    # Without text guidance the makers' code would compute the image's branch and then drop it.
    picture = (picture or usual_image) if text > 1 else 1.0
    return {"cfg_text_scale": text, "cfg_img_scale": picture, "cfg_interval": interval, "cfg_renorm_type": rescaling}


def _empty_model(folder: Path, vae_config: Any) -> Any:
    """The released weights have a shape that their configuration files do not state in full."""
    code = import_module("modeling.bagel")
    text = code.Qwen2Config.from_json_file(folder / "llm_config.json")
    text.update({"layer_module": "Qwen2MoTDecoderLayer", "qk_norm": True, "tie_word_embeddings": False})
    sight = code.SiglipVisionConfig.from_json_file(folder / "vit_config.json")
    sight.update({"num_hidden_layers": sight.num_hidden_layers - 1, "rope": False})
    config = code.BagelConfig(llm_config=text, vit_config=sight, vae_config=vae_config, max_latent_size=_MAX_SIDE // 16)
    with init_empty_weights():
        eyes = code.SiglipVisionModel(sight)
        eyes.vision_model.embeddings.convert_conv2d_to_linear(sight, meta=True)
        return code.Bagel(code.Qwen2ForCausalLM(text), eyes, config)


def _filled(module: Any, file: Path, dtype: torch.dtype) -> Any:
    weights = {key: weight.to(dtype) for key, weight in load_file(file).items()}
    if missing := module.load_state_dict(weights, strict=False, assign=True).missing_keys:
        raise ValueError(f"{file.name} lacks {missing[0]}")
    return module.eval().requires_grad_(False)


def _on_device(prepare: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    return send_to_device(prepare(*args, **kwargs), device)
