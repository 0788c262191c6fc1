"""The three rules for finding a model's transformer blocks, which select different modules for different needs.

- `repeated_blocks`: the blocks whose classes diffusers declares as compilable. For torch.compile.
- `all_blocks`: every block at any depth, text refiners included. For layerwise offload and quantization.
- `block_lists`: only the lists that the main hidden states pass through. For block caching and block counts.
"""

import re
from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch.nn import Module, ModuleList

# By denoiser and path. Values are weak too, since a block that refers to its denoiser would keep the key alive.
_DECLARED_LISTS: WeakKeyDictionary[Module, WeakValueDictionary[str, ModuleList]] = WeakKeyDictionary()


def repeated_blocks(model: Module) -> list[Module]:
    """Return the submodules whose class names the model lists in diffusers' `_repeated_blocks`."""
    declared = getattr(model, "_repeated_blocks", None) or ()
    return [module for module in model.modules() if type(module).__name__ in declared]


def all_blocks(model: Module, _in_list: bool = False) -> Iterator[Module]:
    """Yield the members of the model's outermost lists of blocks, however deep those lists lie."""
    for name, child in model.named_children():
        if isinstance(child, ModuleList):
            yield from all_blocks(child, _in_list or bool(re.search("block|layers|refiner", name)))
        elif _in_list:
            yield child
        else:
            yield from all_blocks(child)


def block_lists(denoiser: Module) -> dict[str, ModuleList]:
    """Return the denoiser's own lists of blocks by path, or the one given to `declare_block_list`."""
    if (declared := _DECLARED_LISTS.get(denoiser)) is not None:
        return dict(declared)
    lists = {name: child for name, child in denoiser.named_children() if isinstance(child, ModuleList)}
    return {name: blocks for name, blocks in lists.items() if ("block" in name or "layer" in name) and len(blocks)}


def declare_block_list(denoiser: Module, blocks: ModuleList | None) -> None:
    """Override `block_lists` for a denoiser whose one list, if any, may lie deep inside, among other models' blocks."""
    paths = [path for path, module in denoiser.named_modules() if module is blocks]
    if blocks is not None and not (paths and isinstance(blocks, ModuleList)):
        raise ValueError("its blocks are no ModuleList inside its denoiser")
    _DECLARED_LISTS[denoiser] = WeakValueDictionary({} if blocks is None else {paths[0]: blocks})
