"""Finding a tiny decoder's file, and reading it in diffusers' layout, its makers' or ComfyUI's."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import diffusers
import huggingface_hub as hub
import torch

from impasto.errors import ImpastoError, RequestError, one_line
from impasto.models import sources
from impasto.models.formats.files import FileTensor, open_file
from impasto.models.tiny_decoder.conventions import convention_of
from impasto.models.tiny_decoder.network import Network, SoftClamp, build_network

_SUFFIXES = (".safetensors", ".sft", ".pth", ".pt", ".bin")
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_LAYER = re.compile(r"(?:(?:taesd_)?decoder\.)?(?P<diffusers>layers\.)?(?P<number>\d+)\.(?P<rest>.+)")
# The encoder of a whole autoencoder, and ComfyUI's copy of the VAE's scaling_factor and shift_factor.
_NOT_DECODER = re.compile(r"(taesd_)?encoder\..+|vae_scale|vae_shift")


class TinyDecoderFile:
    """A tiny decoder's file, with its network on the meta device. Creating one downloads it if it is on the hub."""

    def __init__(self, source: str) -> None:
        self._source = source
        with self._reading():
            path = _locate(source)
            is_diffusers = path.name.startswith(_DIFFUSERS_STEM)
            self.convention = convention_of(Path(source.removesuffix(path.name)).name if is_diffusers else path.name)
            self._tensors = _decoder_tensors(path)
            has_config = is_diffusers and (path.parent / "config.json").is_file()
            self.config = json.loads((path.parent / "config.json").read_bytes()) if has_config else {}
            with torch.device("meta"):
                self.network = self._build()
                self.network.load_state_dict({key: torch.empty(each.shape) for key, each in self._tensors.items()})

    def load(self, device: torch.device, dtype: torch.dtype) -> Network:
        with self._reading():
            weights = {key: tensor.read().to(dtype) for key, tensor in self._tensors.items()}
        self.network.load_state_dict(weights, assign=True)
        return self.network.to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload, no-any-return]

    def _build(self) -> Network:
        if self.config.get("_class_name") == "AutoencoderTiny":
            return Network(SoftClamp(), *diffusers.AutoencoderTiny.from_config(self.config).decoder.layers)
        slope = self.convention.negative_slope
        activation = torch.nn.LeakyReLU(slope, inplace=True) if slope else torch.nn.ReLU(inplace=True)
        return build_network({key: tensor.shape for key, tensor in self._tensors.items()}, activation)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ImpastoError:
            raise
        except Exception as error:
            cause = f"cannot read {self._source} ({one_line(error, 200)})"
            raise RequestError(f"{cause}; give a decoder of the TAESD or TAEHV kind", "tiny_decoder") from error


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        if sources.hub_file(source):
            return sources.fetch(source)
        if source.endswith(_SUFFIXES) or not sources.is_hub_id(source):
            raise RequestError(f"{source} does not exist; give a file, a folder or a hub id", "tiny_decoder")
        path = _download(source)
    if not path.is_dir():
        return path
    names = sorted(file.name for file in path.iterdir() if file.suffix in _SUFFIXES and "encoder" not in file.name)
    if len(names := sources.weight_names(names, None) or names) != 1:
        found = f"several files ({', '.join(names[:5])})" if names else "no decoder that is known by its name"
        raise RequestError(f"{source} has {found}; give one, as {source}/FILE", "tiny_decoder")
    return path / names[0]


@functools.lru_cache(maxsize=8)
def _download(repository: str) -> Path:
    """Download diffusers' files, or the one that is named after the repository, which may hold many large ones."""
    names = ["config.json", f"{_DIFFUSERS_STEM}.safetensors", f"{repository.partition('/')[2]}.safetensors"]
    return Path(hub.snapshot_download(repository, allow_patterns=names))


def _decoder_tensors(path: Path) -> dict[str, FileTensor]:
    """Return the decoder's tensors under the makers' names, which count the clamp that diffusers leaves out."""
    tensors = {}
    for key, tensor in open_file(path).tensors.items():
        if match := _LAYER.fullmatch(key):
            tensors[f"{int(match['number']) + bool(match['diffusers'])}.{match['rest']}"] = tensor
        elif not _NOT_DECODER.fullmatch(key):
            raise ValueError(f"it has the tensor {key}")
    if not tensors:
        raise ValueError("it has no decoder")
    return tensors
