"""Tests of the `ModelTransform` interface, and of the rules that find a denoiser's blocks."""

import gc
import importlib
import pkgutil
import weakref

import pytest
import torch

from impasto import RequestError
from impasto.models import loading, transforms
from impasto.models.model import ModelTransform
from impasto.utils.blocks import all_blocks, block_lists, declare_block_list

from loading import load


def test_every_transform_is_listed_once():
    for module in pkgutil.iter_modules(transforms.__path__):
        importlib.import_module(f"{transforms.__name__}.{module.name}")
    defined = [each.__name__ for each in ModelTransform.__subclasses__() if each.__module__.startswith("impasto.")]
    assert sorted(type(each).__name__ for each in loading.TRANSFORMS) == sorted(defined)


def test_a_new_transform_is_checked_and_prepared_before_loading_and_applied_after(monkeypatch):
    class Recording(ModelTransform):
        def check(self, checkpoint):
            if checkpoint.options.vae_slicing:
                raise RequestError("is refused here", "vae_slicing")

        def prepare(self, model):
            calls.append(("prepare", hasattr(model, "pipeline")))

        def apply(self, model):
            calls.append(("apply", hasattr(model, "pipeline")))

    calls = []
    monkeypatch.setattr(loading, "TRANSFORMS", (*loading.TRANSFORMS, Recording()))
    with pytest.raises(RequestError, match="vae_slicing: is refused here"):
        load("demo", vae_slicing=True)
    assert not calls
    load("demo").close()
    assert calls == [("prepare", False), ("apply", True)]


def test_a_declared_block_list_overrides_the_search_and_keeps_nothing_alive():
    denoiser = torch.nn.Module()
    denoiser.layers, denoiser.inner = torch.nn.ModuleList([torch.nn.Identity()]), torch.nn.Module()
    denoiser.inner.blocks = torch.nn.ModuleList([torch.nn.Identity()])
    assert list(all_blocks(denoiser)) == [*denoiser.layers, *denoiser.inner.blocks]
    assert block_lists(denoiser) == {"layers": denoiser.layers}
    declare_block_list(denoiser, None)
    assert block_lists(denoiser) == {}
    declare_block_list(denoiser, denoiser.inner.blocks)
    assert block_lists(denoiser) == {"inner.blocks": denoiser.inner.blocks}
    denoiser.inner.blocks[0].parents = [denoiser]
    reference = weakref.ref(denoiser)
    del denoiser
    gc.collect()
    assert reference() is None
