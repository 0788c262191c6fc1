"""The transforms for `controlnet_path`, `ip_adapter_path` and `textual_inversion_path`."""

import copy
import inspect
import logging

import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.controls import controlnet, files, inversion, ip_adapter
from impasto.models.devices import DTYPES
from impasto.models.memory.offload import offloads, streams
from impasto.models.model import Model, ModelTransform
from impasto.models.partial_load import holds

_log = logging.getLogger(__name__)


class AttachControlNets(ModelTransform):
    """Adds the ControlNets as one component, which only the pipelines that take one will see."""

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.options.controlnet_path:
            _check_offload(checkpoint)

    def prepare(self, model: Model) -> None:
        if not model.options.controlnet_path:
            return
        found, dtype = model.checkpoint.attachments, DTYPES[model.precision]
        _check_offload(model.checkpoint)  # again, as the offload may have been chosen since
        is_held = not model.part or holds(model.part, found.control_name, None)
        loaded = {
            net: net.load(dtype) if is_held else torch.nn.Module.to(copy.deepcopy(net.skeleton), dtype)
            for net in dict.fromkeys(found.controlnets)
        }
        nets = [loaded[net] for net in found.controlnets]
        model.attached[found.control_name] = controlnet.joined(nets, found.control_pipelines)


class AttachIPAdapters(ModelTransform):
    """Adds the IP-Adapters' layers to the denoiser, and their image encoder to the pipeline."""

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.options.ip_adapter_path:
            assert checkpoint.attachments.ip_adapters

    def prepare(self, model: Model) -> None:
        if not model.options.ip_adapter_path:
            return
        found, dtype = model.checkpoint.attachments, DTYPES[model.precision]
        _refuse_borrowed(model, found.denoiser_name, ip_adapter.FIELD)
        if encoder := found.image_encoder:
            is_held = not model.part or holds(model.part, "image_encoder", None)
            model.attached["image_encoder"] = encoder.load(dtype) if is_held else encoder.skeleton().to(dtype)
            if "feature_extractor" not in model.checkpoint.components:  # a safety checker's is the same kind
                model.attached["feature_extractor"] = encoder.processor()

    def apply(self, model: Model) -> None:
        if model.options.ip_adapter_path:
            name, adapters = model.checkpoint.attachments.denoiser_name, model.checkpoint.attachments.ip_adapters
            ip_adapter.load_into(model.modules[name], name, type(model.pipeline), adapters)


class AddTextualInversions(ModelTransform):
    """Adds each textual inversion's tokens to the tokenizers, and its vectors to the text encoders."""

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.options.textual_inversion_path:
            assert checkpoint.attachments.inversions

    def apply(self, model: Model) -> None:
        for each in model.checkpoint.attachments.inversions if model.options.textual_inversion_path else ():
            for embedding in each.embeddings:
                if embedding.encoder in model.held:
                    _add_embedding(model, embedding)
            if not model.options.textual_inversion_token and model.part in (None, "encode"):
                _log.warning("write %s in a prompt to use %s", " or ".join(each.tokens), each.source)


def _add_embedding(model: Model, embedding: inversion.Embedding) -> None:
    token, name, vectors = embedding
    _refuse_borrowed(model, name, inversion.FIELD)
    encoder = getattr(model.pipeline, name)
    tokenizer = getattr(model.pipeline, name.replace("text_encoder", "tokenizer"))
    table = encoder.get_input_embeddings()
    if not (type(table.weight) is torch.nn.Parameter and table.weight.dtype in DTYPES.values()):
        raise RequestError(f"the {name}'s embeddings are quantized, and take no more; drop one", inversion.FIELD)
    if token in tokenizer.get_vocab():
        raise RequestError(f"is needed, as {token} is a word of the model already; give another", inversion.TOKEN_FIELD)
    # The new rows are drawn at random before they are set.
    with torch.random.fork_rng(devices=[]), files.without_log("transformers.modeling_utils", "new embeddings will be"):
        model.pipeline.load_textual_inversion(vectors, token=token, tokenizer=tokenizer, text_encoder=encoder)


def _check_offload(checkpoint: Checkpoint) -> None:
    """Refuse to offload a denoiser whose own layers the ControlNet runs, before the denoiser's call uploads them."""
    net_class, options = checkpoint.attachments.controlnets[0].model_class, checkpoint.options
    build = getattr(net_class, "from_transformer", None)
    shares_layers = build is not None and "controlnet" in inspect.signature(build).parameters
    if shares_layers and (offloads(options, "denoiser") or streams(options, "denoiser")):
        cause = f"a {net_class.__name__} shares the denoiser's layers, which cannot be offloaded"
        raise RequestError(f"{cause}; set dit_cpu_offload and dit_layerwise_offload to false", controlnet.FIELD)


def _refuse_borrowed(model: Model, name: str, field: str) -> None:
    if name in model.borrowed and model.checkpoint.pipeline is None:  # a pipeline in memory is copied
        raise RequestError(f"would change your own {name}; load it into that with diffusers, and drop it", field)
