"""The adapter for HunyuanImage-3."""

import functools
import importlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch

from impasto.errors import ModelError, RequestError
from impasto.external.api import ExternalModel, Pictures, Setup
from impasto.external.builtin.common import Denoiser, check_choice, check_number, patched, refuse_unless, require_cuda

_SETTINGS = {  # request fields, and their names in generation_config.json
    "num_inference_steps": "diff_infer_steps",
    "guidance_scale": "diff_guidance_scale",
    "flow_shift": "flow_shift",
}


class HunyuanImage3(ExternalModel):
    """Runs HunyuanImage-3 through its upstream `generate_image`."""

    files = ("generation_config.json", "tokenizer_config.json", "*.safetensors")
    hub_id = "tencent/HunyuanImage-3.0"
    code_file = "hunyuan_image_3/hunyuan.py"
    code_source = "github.com/Tencent-Hunyuan/HunyuanImage-3.0 at commit 1d011c8"  # later ones have another layout
    requires = ("transformers>=4.56,<5",)
    precisions = ("bf16",)

    @classmethod
    def recognizes(cls, folder: Path) -> bool:
        config = folder / "config.json"
        return config.is_file() and b'"HunyuanImage3ForCausalMM"' in config.read_bytes()

    @classmethod
    def defaults(cls, folder: Path) -> Mapping[str, object]:
        settings = json.loads((folder / "generation_config.json").read_bytes())
        return {field: settings[key] for field, key in _SETTINGS.items()}

    def __init__(self, setup: Setup) -> None:
        config = json.loads((setup.folder / "config.json").read_bytes())
        if config.get("cfg_distilled") or config.get("use_meanflow"):  # that commit would drop their extra weights
            raise ModelError(f"{setup.folder} is distilled, and needs later code than this adapter; use {self.hub_id}")
        require_cuda(setup.device, "HunyuanImage-3")
        self._code = importlib.import_module("hunyuan_image_3.hunyuan")
        vars(self._code)["print"] = lambda *_, **__: None  # stdout is reserved for the output paths
        self.model = self._code.HunyuanImage3ForCausalMM.from_pretrained(
            setup.folder, attn_implementation="sdpa", moe_impl="eager", dtype="auto", device_map=setup.device_map
        )
        self.model.load_tokenizer(str(setup.folder))
        self.denoiser = Denoiser(self.model, "diffusion_prediction")
        self.blocks = self.model.model.layers

    def __call__(
        self,
        prompt: str,
        generator: torch.Generator,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = 50,
        guidance_scale: float = 5.0,
        flow_shift: float = 3.0,
        bot_task: str = "image",
        system_prompt: str | None = None,
        max_new_tokens: int | None = None,
    ) -> Pictures:
        if guidance_scale <= 1:
            raise RequestError("must be above 1, as the upstream code cannot run without CFG", "guidance_scale")
        check_choice("bot_task", bot_task, ("image", "think", "recaption"))
        if bot_task != "image" and self.model.generation_config.sequence_template == "pretrain":
            # The upstream code would generate all the text, and then fail to find an assistant's turn in it.
            cause = f"bot_task {bot_task} needs weights whose sequence_template is instruct, and these are pretrain"
            raise RequestError(f"{cause}; drop it", "diffusers_kwargs")
        refuse_unless(bot_task != "image", "bot_task is think or recaption", max_new_tokens=max_new_tokens)
        max_new_tokens = 8192 if max_new_tokens is None else max_new_tokens
        check_number("max_new_tokens", max_new_tokens, 1, 8192, whole=True)
        if not isinstance(system_prompt, str | None):
            raise RequestError("system_prompt should be one text", "diffusers_kwargs")
        settings = dict(zip(_SETTINGS.values(), (num_inference_steps, guidance_scale, flow_shift), strict=True))
        model = patched(
            self.model,
            generation_config=patched(self.model.generation_config, **settings),
            forward=functools.wraps(self.model.forward)(lambda **inputs: self._forward(inputs)),
        )
        pipeline = model.pipeline  # a lazy property, so this pipeline is bound to the copy
        pipeline.set_progress_bar_config(disable=True)
        pipeline.set_scheduler(self.follow(pipeline.scheduler))
        model._pipeline = lambda **call: pipeline(**call | {"generator": [generator], "output_type": "np"})
        torch.manual_seed(generator.initial_seed())  # for text sampling; each run has its own global RNG state
        side = self.model.config.image_base_size
        image = model.generate_image(
            prompt,
            seed=generator.initial_seed(),
            image_size=(height or side, width or side) if height or width else "auto",
            use_system_prompt=None if system_prompt is None else "custom",
            system_prompt=system_prompt,
            bot_task=bot_task,
            max_new_tokens=max_new_tokens,
        )
        return Pictures([image])

    def _forward(self, inputs: dict[str, object]) -> object:
        if inputs["mode"] != "gen_image":
            self.pause()
            return self.model(**inputs)
        # The layers update the KV cache in place. Skipping a step is safe: only the prompt's entries are used again,
        # and the first step writes those.
        return self._code.CausalMMOutputWithPast(
            diffusion_prediction=self.denoiser(**inputs), past_key_values=inputs["past_key_values"]
        )
