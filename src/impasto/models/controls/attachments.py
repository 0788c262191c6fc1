"""`Attachments`, all that the load options attach to a model, checked against its configuration."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.controls import controlnet, files, inversion, ip_adapter
from impasto.models.controls.controlnet import ControlNet
from impasto.models.controls.inversion import TextualInversion
from impasto.models.controls.ip_adapter import ImageEncoder, IPAdapter
from impasto.models.controls.pipelines import control_component, pipeline_taking
from impasto.models.sampling.siblings import controlled_pipelines


class Attachments:
    """A model's ControlNets, IP-Adapters and textual inversions. Creating it reads their files, and not the model's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        self._pipeline_class = checkpoint.pipeline_class
        self.denoiser_name = ""  # of the component that the ControlNets and IP-Adapters act on
        self.controlnets: list[ControlNet] = []
        self.control_pipelines: list[type] = []  # the classes that could run the model with a ControlNet
        self.control_name = ""  # of the component that they become
        self.ip_adapters: list[IPAdapter] = []
        self.image_encoder: ImageEncoder | None = None  # None if the model has its own
        self.inversions: list[TextualInversion] = []
        self.skeletons: dict[str, Any] = {}  # the components that are added, by name, without their weights
        if options.controlnet_path or options.ip_adapter_path:
            self.denoiser_name = next(iter(parts_for(checkpoint, "denoiser")), "")
        if options.controlnet_path:
            self._find_controlnets(checkpoint, options.controlnet_path)
        if options.ip_adapter_path:
            self._find_ip_adapters(checkpoint, options.ip_adapter_path)
        if options.textual_inversion_path:
            self._find_inversions(checkpoint, options.textual_inversion_path)

    def files(self) -> list[Path]:
        """Return all their weight files, downloaded if need be."""
        found = [file for net in self.controlnets for file in net.weight_files]
        found += [each.file for each in self.ip_adapters] + [each.file for each in self.inversions]
        return found + (self.image_encoder.weight_files() if self.image_encoder else [])

    @cached_property
    def controlnet_fingerprint(self) -> str:
        return files.fingerprint(file for net in self.controlnets for file in net.weight_files)

    @cached_property
    def ip_adapter_fingerprint(self) -> str:
        return files.fingerprint(each.file for each in self.ip_adapters)

    def _find_controlnets(self, checkpoint: Checkpoint, given: list[str]) -> None:
        pipelines = self.control_pipelines = controlled_pipelines(checkpoint)
        if not pipelines:
            name, is_named = self._pipeline_class.__name__, checkpoint.options.pipeline_class_name
            cause = f"{name} takes no ControlNet" if is_named else f"diffusers has no ControlNet pipeline for {name}"
            raise RequestError(f"{cause}; drop it", controlnet.FIELD)
        denoiser = skeleton(checkpoint, self.denoiser_name)
        # A net that is named twice is loaded once, which is how a Union model takes several images.
        distinct = {source: ControlNet(source, pipelines, denoiser) for source in dict.fromkeys(given)}
        self.controlnets = [distinct[source] for source in given]
        controlled = pipeline_taking(self.controlnets[0].model_class, pipelines)
        self.control_name = control_component(controlled or pipelines[0]) or ""
        self.skeletons[self.control_name] = controlnet.joined([net.skeleton for net in self.controlnets], pipelines)

    def _find_ip_adapters(self, checkpoint: Checkpoint, given: list[str]) -> None:
        self._require_loader(checkpoint, "load_ip_adapter", ip_adapter.FIELD)
        self.ip_adapters = [IPAdapter(source) for source in given]
        if (denoiser := skeleton(checkpoint, self.denoiser_name)) is not None:
            with torch.device("meta"):
                ip_adapter.load_into(denoiser, self.denoiser_name, self._pipeline_class, self.ip_adapters)
        if source := checkpoint.options.ip_adapter_image_encoder_path:
            files.require(source, ip_adapter.ENCODER_FIELD)
            self.image_encoder = ImageEncoder(source)
        elif "image_encoder" not in checkpoint.components:
            self.image_encoder = ImageEncoder.beside(self.ip_adapters[0])
        if self.image_encoder:
            self.skeletons["image_encoder"] = self.image_encoder.skeleton()
        own = transformers.PretrainedConfig(**checkpoint.config_of("image_encoder"))
        for adapter in self.ip_adapters:
            if problem := adapter.misfit(self.image_encoder.config if self.image_encoder else own):
                raise RequestError(f"{problem}; give the one encoder that all adapters use", ip_adapter.ENCODER_FIELD)

    def _find_inversions(self, checkpoint: Checkpoint, given: list[str]) -> None:
        self._require_loader(checkpoint, "load_textual_inversion", inversion.FIELD)
        tokens: list[str | None] = [*(checkpoint.options.textual_inversion_token or ())] or [None] * len(given)
        self.inversions = [TextualInversion(source, token) for source, token in zip(given, tokens, strict=True)]
        seen: set[tuple[str, str]] = set()
        for each in self.inversions:
            for token, encoder, vectors in each.embeddings:
                if encoder not in checkpoint.components:
                    raise each.refusal(f"it has an embedding for a {encoder}, which the model lacks")
                module = skeleton(checkpoint, encoder)
                width = vectors.shape[-1] if module is None else module.get_input_embeddings().weight.shape[-1]
                if vectors.shape[-1] != width:
                    raise each.refusal(f"its vectors have {vectors.shape[-1]} values, and the {encoder}'s have {width}")
                if (token, encoder) in seen:
                    raise RequestError(f"two files use the token {token}; give each its own", inversion.TOKEN_FIELD)
                seen.add((token, encoder))

    def _require_loader(self, checkpoint: Checkpoint, method: str, field: str) -> None:
        if checkpoint.is_modular or not hasattr(self._pipeline_class, method):
            raise RequestError(f"diffusers cannot load one into {self._pipeline_class.__name__}; drop it", field)
