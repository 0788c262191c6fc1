"""An accelerator in one file: it skips the second CFG call at some steps, as FasterCache does (Lv et al. 2024).

The difference between the two CFG branches changes slowly, so it can be measured at one step and reused at the next.

    impasto generate demo --prompt "a large red ring on sand" \
        --accelerator-path examples/accelerator/cfg_cache.py --accelerators '{"cfg_cache": {"interval": 3}}'
"""

from collections.abc import Callable

import torch
from pydantic import Field
from torch.utils._pytree import tree_map

from impasto.accelerators import Accelerator, AcceleratorConfig, DenoiserInput


class CFGCacheConfig(AcceleratorConfig):
    interval: int = Field(2, ge=1, description="compute both branches at every nth step")


class CFGCache(Accelerator):
    """Derives a step's second denoiser output from its first, and their last measured difference."""

    name = "cfg_cache"
    Config = CFGCacheConfig
    conflicts = ("forecast",)  # it hides steps from later accelerators, so the interval would mean something else

    def __init__(self, config: CFGCacheConfig) -> None:
        super().__init__(config)
        self._interval = config.interval
        self._first_output: object = None
        self._differences: dict[object, object] = {}

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        if call.position == 0:
            self._first_output = proceed(call)
            return self._first_output
        key = call.loop, call.branch
        if call.step % self._interval and key in self._differences:
            return tree_map(torch.add, self._first_output, self._differences[key])
        output = proceed(call)
        self._differences[key] = tree_map(torch.sub, output, self._first_output)
        return output

    def warnings(self, steps: int) -> list[str]:
        return [] if self._differences else ["cfg_cache: this request has no separate call for each CFG branch"]
