"""Lets code that was written for CUDA run on a CPU. Python imports this at start, in each process of the test."""

import contextlib
from importlib.machinery import SourceFileLoader


def cpu_for_cuda(torch):
    start = torch.autocast.__init__

    def on_cpu(self, device_type, dtype=None, *args, **kwargs):  # float16 convolutions are very slow on a CPU
        start(self, "cpu", torch.bfloat16, *args, **kwargs)

    def wide_group_norm(values, groups, weight, bias, eps):  # in float32, as under CUDA's autocast
        return torch.group_norm(values.float(), groups, weight.float(), bias.float(), eps)

    torch.autocast.__init__ = on_cpu
    torch.nn.functional.group_norm = wide_group_norm
    torch.cuda.set_device = lambda device: None
    torch.cuda.nvtx.range = lambda name: contextlib.nullcontext()


def narrow_vae(module):
    """Bagel's VAE has no configuration file, and at full width one edit takes minutes."""
    settings = module.AutoEncoderParams
    module.AutoEncoderParams = lambda **values: settings(**values | {"ch": 32, "ch_mult": [1, 1, 1, 1]})


def small_inputs(module):
    """Bagel enlarges an input image to 512 pixels, and an edit is then of that size."""
    transform = module.ImageTransform
    module.ImageTransform = lambda longest, shortest, stride: transform(longest // 4, shortest // 4, stride)


CHANGES = {"torch": cpu_for_cuda, "modeling.autoencoder": narrow_vae, "data.transforms": small_inputs}
run_module = SourceFileLoader.exec_module


def run_and_change(loader, module):
    run_module(loader, module)
    if module.__name__ in CHANGES:
        CHANGES[module.__name__](module)


SourceFileLoader.exec_module = run_and_change
