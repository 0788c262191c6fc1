"""The features of an image's patches, from a pretrained DINOv2, for the perceptual metric."""

import math
import os

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from impasto.errors import ModelError, RequestError
from impasto.models import sources
from impasto.utils.libraries import captured_logs

_MODEL_TYPES = ("dinov2", "dinov2_with_registers")
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # ImageNet's, as in its training
_MIN_PATCHES, _MAX_PATCHES = 16**2, 32**2


class PatchFeatures:
    """A DINOv2 model on the CPU, where it takes none of the device's memory."""

    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, AutoModel

        path = os.path.expanduser(name)
        try:
            with sources.loading(name, is_local=os.path.exists(path)), captured_logs():
                config = AutoConfig.from_pretrained(path, trust_remote_code=False)
                if config.model_type not in _MODEL_TYPES:
                    raise ModelError(f"{name} is a {config.model_type} model; give a DINOv2 model")
                model, report = AutoModel.from_pretrained(
                    path, dtype=torch.float32, device_map="cpu", trust_remote_code=False, output_loading_info=True
                )
            if missing := sorted(report["missing_keys"]):  # transformers would leave them random
                raise ModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; check its files")
        except ModelError as error:
            raise RequestError(str(error), "metric_model") from error
        self._model, self._patch = model.eval(), int(config.patch_size)

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8]) -> torch.Tensor:
        """Return a unit vector for each patch. The image is resized whole and keeps its shape, with no crop."""
        height, width = pixels.shape[:2]
        patches = min(max(height * width / self._patch**2, _MIN_PATCHES), _MAX_PATCHES)
        rows, columns = (max(1, round(side * math.sqrt(patches / (height * width)))) for side in (height, width))
        image = Image.fromarray(pixels).resize((columns * self._patch, rows * self._patch), Image.Resampling.BICUBIC)
        values = torch.from_numpy((np.asarray(image, np.float32) / 255 - _MEAN) / _STD).permute(2, 0, 1)
        tokens = self._model(values[None]).last_hidden_state[0]
        return functional.normalize(tokens[-rows * columns :], dim=-1)  # the class token and registers come first
