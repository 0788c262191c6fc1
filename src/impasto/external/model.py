"""Loads an external model onto its device."""

import os
import sys
from collections.abc import Mapping

import torch

from impasto.errors import ImpastoError, ModelError
from impasto.external.api import ExternalModel, Setup
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.devices import DTYPES, out_of_memory
from impasto.models.embeddings import EmbeddingCache
from impasto.models.lora.adapters import Adapters
from impasto.models.memory.offload import Offload, Sleep
from impasto.models.model import Model
from impasto.utils.blocks import declare_block_list


class LoadedExternal(Model):
    """A loaded external model. Its `pipeline` is the adapter, and no model transform is applied to it."""

    checkpoint: ExternalCheckpoint

    def _load(self, components: Mapping[str, object]) -> None:
        checkpoint, options = self.checkpoint, self.checkpoint.options
        if self.part or components:
            raise ModelError(f"{checkpoint.name} is not a diffusers pipeline, and cannot be split; use one engine")
        self.precision = self.vae_precision = checkpoint.precision
        with checkpoint.loading():
            self.pipeline = self._make_adapter()
            declare_block_list(self.pipeline.denoiser, self.pipeline.blocks)
        self.modules = {name: m for name, m in vars(self.pipeline).items() if isinstance(m, torch.nn.Module)}
        self.denoisers = [self.pipeline.denoiser]
        self.text_encoders, self.attention_layers = {}, []
        self.embeddings = EmbeddingCache(0)
        self.offload = Offload({}, options, self.device)
        self.adapters = Adapters(self.pipeline, {}, self.offload, self.device)
        self.held = self.modules
        self.record = {"model_path": options.model_path, "dit_precision": self.precision}

    def sleep(self) -> Sleep:
        if len({weight.device for module in self.held.values() for weight in module.parameters()}) > 1:
            raise ImpastoError("a model that is spread over several devices cannot sleep; load it with --device cuda:N")
        return super().sleep()

    def _make_adapter(self) -> ExternalModel:
        checkpoint, options = self.checkpoint, self.checkpoint.options
        if options.code_path and (code := os.path.abspath(options.code_path)) not in sys.path:
            sys.path.insert(0, code)
        device_map = "auto" if options.device == "auto" and self.device.type == "cuda" else str(self.device)
        try:
            return checkpoint.adapter(Setup(checkpoint.folder, self.device, DTYPES[self.precision], device_map))
        except Exception as error:
            if out_of_memory(error):
                raise ModelError(f"{checkpoint.name} does not fit on {self.device}; use a larger device") from error
            raise
