"""Tiny decoders with random weights, in the files that their makers publish, and a plain reference for them."""

import safetensors.torch
import torch
import torch.nn.functional as F


def write_real_size(name, folder):
    """Write taew2_1 or taef2 at its real size, less its encoder, and return the file."""
    state = {"taew2_1": taehv, "taef2": lambda: as_diffusers(taesd(32, pooled=True))}[name]()
    return write({key: tensor.half() for key, tensor in state.items()}, folder / f"{name}.safetensors")


def write(state, file):
    (safetensors.torch.save_file if file.suffix == ".safetensors" else torch.save)(state, file)
    return file


class _Layers(dict):
    """A state dict, whose weights keep the size of the values that pass through them."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def conv(self, name, inputs, outputs, side=3, bias=True, gain=1.0):
        weight = torch.randn(outputs, inputs, side, side, generator=self.generator)
        self[f"{name}.weight"] = weight * gain / (side * inputs**0.5)
        if bias:
            self[f"{name}.bias"] = 0.1 * torch.randn(outputs, generator=self.generator)

    def block(self, name, inputs, width):
        for index, channels in ((0, inputs), (2, width), (4, width)):
            self.conv(f"{name}.conv.{index}", channels, width, gain=0.8)

    def output(self, name, inputs, outputs):
        self.conv(name, inputs, outputs, gain=0.15)
        self[f"{name}.bias"] += 0.5


def taesd(channels, width=64, levels=3, pooled=False):
    """Return the tensors of taesd_decoder.pth, or with `pooled` those of taef2_decoder.pth."""
    state = _Layers()
    state.conv(1, channels, width)
    for first in range(3, 3 + 5 * levels, 5):
        for index in range(first, first + 3):
            state.block(index, width, width)
            if pooled and first == 3:
                state.conv(f"{index}.pool.0", width, 4 * width, 1, bias=False)
                state[f"{index}.pool.1.weight"] = torch.linspace(0.5, 1, 4 * width)
                state[f"{index}.pool.1.bias"] = torch.linspace(-0.1, 0.1, 4 * width)
                state.conv(f"{index}.pool.3", 4 * width, width, 1, bias=False, gain=0.3)
        state.conv(first + 4, width, width, bias=False)
    state.block(3 + 5 * levels, width, width)
    state.output(4 + 5 * levels, width, 3)
    return dict(state)


def as_diffusers(state):
    parts = ((*key.split(".", 1), tensor) for key, tensor in state.items())
    return {f"decoder.layers.{int(number) - 1}.{rest}": tensor for number, rest, tensor in parts}


def taehv(channels=16, widths=(256, 128, 64, 64), strides=(1, 2, 2), patch=1):
    """Return the decoder's tensors of a TAEHV file. The defaults are those of taew2_1."""
    state = _Layers()
    state.conv("decoder.1", channels, widths[0])
    for level, stride in enumerate(strides):
        first, width = 3 + 6 * level, widths[level]
        for index in range(first, first + 3):
            state.block(f"decoder.{index}", 2 * width, width)
        state.conv(f"decoder.{first + 4}.conv", width, stride * width, 1, bias=False)
        state.conv(f"decoder.{first + 5}", width, widths[level + 1], bias=False)
    state.output(f"decoder.{4 + 6 * len(strides)}", widths[-1], 3 * patch**2)
    return dict(state)


def _conv(state, name, x):
    weight = state[f"{name}.weight"]
    return F.conv2d(x, weight, state.get(f"{name}.bias"), padding=weight.shape[-1] // 2)


def _block(state, name, x, inputs, activation=F.relu):
    for index in (0, 2):
        inputs = activation(_conv(state, f"{name}.conv.{index}", inputs))
    return activation(x + _conv(state, f"{name}.conv.4", inputs))


def run_taesd(state, latents):
    """Decode (batch, channels, height, width) into [0, 1]."""
    x = F.relu(_conv(state, 1, 3 * torch.tanh(latents / 3)))
    for first in (3, 8, 13):
        for index in range(first, first + 3):
            if f"{index}.pool.0.weight" in state:
                affine = state[f"{index}.pool.1.weight"], state[f"{index}.pool.1.bias"]
                normed = F.group_norm(_conv(state, f"{index}.pool.0", x), 4, *affine)
                x = x + _conv(state, f"{index}.pool.3", F.relu(normed))
            x = _block(state, index, x, x)
        x = _conv(state, first + 4, F.interpolate(x, scale_factor=2))
    return _conv(state, 19, _block(state, 18, x, x)).clamp(0, 1)


def run_taehv(state, latents, activation=F.relu):
    """Decode (frames, channels, height, width) into [0, 1], all at once, and trim no frames."""
    x = activation(_conv(state, "decoder.1", 3 * torch.tanh(latents / 3)))
    for first in (3, 9, 15):
        for index in range(first, first + 3):
            previous = torch.cat([0 * x[:1], x[:-1]])
            x = _block(state, f"decoder.{index}", x, torch.cat([x, previous], 1), activation)
        x = F.interpolate(x, scale_factor=2)
        x = _conv(state, f"decoder.{first + 4}.conv", x).reshape(-1, *x.shape[1:])
        x = _conv(state, f"decoder.{first + 5}", x)
    x = _conv(state, "decoder.22", activation(x))
    return F.pixel_shuffle(x, round((x.shape[1] / 3) ** 0.5)).clamp(0, 1)
