"""The transform for `--tiny-decoder`, which loads a small network that can decode in place of the VAE."""

import math

import diffusers

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import skeleton
from impasto.models.devices import DTYPES
from impasto.models.memory.activations import OutputSize, latent_shape
from impasto.models.memory.tiling import spatial_ratio, temporal_ratio
from impasto.models.model import Model, ModelTransform
from impasto.models.sampling.signature import signature_of
from impasto.models.tiny_decoder.conventions import CONVENTIONS, Convention
from impasto.models.tiny_decoder.decoder import TinyDecoder
from impasto.models.tiny_decoder.file import TinyDecoderFile


class LoadTinyDecoder(ModelTransform):
    """Sets `Model.tiny_decoder`, in the process that decodes. Each run chooses whether to use it."""

    def check(self, checkpoint: Checkpoint) -> None:
        if not (source := checkpoint.options.tiny_decoder):
            return
        kind, names = signature_of(checkpoint.pipeline_class).kind, checkpoint.vae_names
        vae = skeleton(checkpoint, names[0]) if names and kind != "sound" else None
        if vae is None or (shape := latent_shape(vae, OutputSize(1, 1))) is None:
            raise RequestError(f"{checkpoint.name} has no image or video VAE to replace; drop it", "tiny_decoder")
        file = TinyDecoderFile(source)
        network = file.network
        found = _describe(network.latent_channels, network.spatial_ratio, network.temporal_ratio)
        frames = None
        if len(shape) == 5:  # an image model with a video VAE has one latent frame, which any ratio fits
            frames = (network.temporal_ratio or 1) if kind == "picture" else temporal_ratio(vae)
        if found != (needed := _describe(shape[1], spatial_ratio(vae), frames)):
            cause = f"{source} decodes {found}, and {checkpoint.name} has {needed}"
            raise RequestError(f"{cause}; give the one that was made for its VAE", "tiny_decoder")
        if _is_for_another_vae(file.convention, vae):
            cause = f"{source} is named for another VAE than that of {checkpoint.name}"
            raise RequestError(f"{cause}; give the one that was made for it", "tiny_decoder")
        if len(vae.config.get("latents_mean") or ()) > shape[1]:
            raise RequestError(f"{checkpoint.name} normalizes each frame differently; drop it", "tiny_decoder")

    def prepare(self, model: Model) -> None:
        if (source := model.options.tiny_decoder) and model.part in (None, "decode"):
            model.tiny_decoder = TinyDecoder(TinyDecoderFile(source), model.device, DTYPES[model.vae_precision])

    def apply(self, model: Model) -> None:
        if model.tiny_decoder:
            model.tiny_decoder.stand_in_for(model.modules[model.checkpoint.vae_names[0]], model.pipeline)


def _describe(channels: int, spatial: int | None, temporal: int | None) -> str:
    size = f"{channels} channels for {spatial} x {spatial} pixels"
    return f"video latents of {size} x {temporal} frames" if temporal else f"image latents of {size}"


def _is_for_another_vae(convention: Convention, vae: diffusers.ModelMixin) -> bool:
    """Whether both the decoder's name and the VAE are well known, and do not belong together."""
    constant = (vae.config.get("latents_mean") or [vae.config.get("scaling_factor") or 1])[0]
    known = [each.vae_constant for each in CONVENTIONS if math.isclose(each.vae_constant or math.inf, constant)]
    return bool(known) and convention.vae_constant not in (None, *known)
