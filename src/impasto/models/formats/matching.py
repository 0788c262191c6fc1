"""Matches the weights of a file with the parameters of a model, from shapes alone. Every tensor is accounted for."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import diffusers
import torch

from impasto.errors import one_line, some_of
from impasto.models.formats.converters import Component, converters_for
from impasto.models.formats.stored import StoredWeight
from impasto.models.formats.tracing import Recipe, trace

# Tensors that inference does not use. They are ignored if the model has no parameter for them.
_NOT_USED = re.compile(
    r"""(^|\.)(
        position_ids | inv_freq | logit_scale | num_batches_tracked     # derived from the config, or for training
      | mask_token                                                      # for training
      | spiece_model | tekken_model | tokenizer_json                    # a tokenizer, which the base model has
      | comfy_attention\.config                                         # ComfyUI's choice of an attention kernel
      | (repa_projectors | model_ema | loss | mtp)\..*                  # heads and copies for training
      | norm_final\.weight | per_channel_statistics\.(channel | mean-of-stds.*)     # never read by their models
      | (lm_head | text_projection)(\.weight)?                          # a head that the pipeline's encoder lacks
    )$""",
    re.VERBOSE,
)
# Empty tensors that a file uses as flags, and the config setting that each one stands for.
_MARKERS = {"__index_timestep_zero__": "zero_cond_t"}
_STATISTICS = ("latents_mean", "latents_std")  # tensors in a VAE's file, which diffusers keeps in its config
_VISION = ("visual", "vision_tower", "multi_modal_projector")


@dataclass(frozen=True)
class Match:
    """The mapping of a file's weights onto a model's parameters, with whatever did not fit."""

    weights: Mapping[str, StoredWeight]
    recipes: Mapping[str, Recipe]  # by the model's state dict keys
    absent: tuple[str, ...] = ()  # modules of a language model that the file may omit, and does
    missing: tuple[str, ...] = ()  # the model's other keys that the file has no tensor for
    faults: tuple[str, ...] = ()  # error phrases for the file's tensors that do not fit

    @property
    def problems(self) -> list[str]:
        return [*self.faults, *([f"it lacks {some_of(self.missing)}"] if self.missing else [])]


def is_unused(key: str) -> bool:
    return _NOT_USED.search(key) is not None


def match(model: Component, weights: Mapping[str, StoredWeight], metadata: Mapping[str, str]) -> Match:
    """Return the match under the first naming that fits, or else the closest. `model` may be on the meta device."""
    tried, errors = [], []
    for named in _without_prefixes(weights):
        for converter in converters_for(model, metadata):
            try:
                recipes = trace(converter, {key: weight.shape for key, weight in named.items()})
            except KeyError as error:
                errors.append(f"it lacks {error.args[0]}")
            except ValueError as error:
                errors.append(one_line(error, 300))
            except (LookupError, RuntimeError, TypeError, AttributeError):
                continue  # the converter found none of the names that it expects
            else:
                tried.append(_compare(model, named, recipes))
                if not tried[-1].problems:
                    return tried[-1]
    nearest = min(tried, key=lambda each: (len(each.missing), len(each.faults)), default=None)
    if nearest and (not errors or len(nearest.recipes) > len(nearest.missing)):
        return nearest
    return Match(weights, {}, faults=tuple(errors[-1:]) or ("none of its names is known",))


def tied_names(model: Component) -> dict[str, list[str]]:
    """Map each state dict key to all the keys that share its tensor, itself included."""
    groups, state = defaultdict(list), model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        groups[id(tensor)].append(key)
    return {key: groups[id(tensor)] for key, tensor in state.items()}


def dtype_of(model: Component, key: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that `from_pretrained` gives this parameter. Some layers are kept in float32."""
    in_fp32 = {*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())}
    if isinstance(model, diffusers.ModelMixin) or dtype == torch.float16:
        in_fp32 |= {*(getattr(model, "_keep_in_fp32_modules", None) or ())}
    return dtype if in_fp32.isdisjoint(key.split(".")) else torch.float32


def keeps_quantized(model: Component, names: list[str]) -> bool:
    """Whether the parameter with these tied names can stay quantized, as plain Linear and Embedding weights can."""
    paths = [name.rpartition(".") for name in names]
    plain = torch.nn.Linear, torch.nn.Embedding
    return all(attribute == "weight" and type(model.get_submodule(path)) in plain for path, _, attribute in paths)


def _without_prefixes(weights: Mapping[str, StoredWeight]) -> Iterator[dict[str, StoredWeight]]:
    """Yield the weights as they are, then with ever more of their common prefix (`model.diffusion_model.`) removed."""
    paths = [key.split(".")[:-1] for key in weights if not is_unused(key) and key not in _MARKERS]
    shared = [words[0] for words in itertools.takewhile(lambda words: len({*words}) == 1, zip(*paths, strict=False))]
    for length in range(len(shared) + 1):
        prefix = "".join(f"{word}." for word in shared[:length])
        yield {key.removeprefix(prefix): weight for key, weight in weights.items()}


def _compare(model: Component, weights: Mapping[str, StoredWeight], converted: Mapping[str, Recipe]) -> Match:
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    recipes = {key: recipe for key, recipe in converted.items() if key in shapes}
    read = {source for recipe in recipes.values() for source in recipe.sources}
    unmatched = {source for key, recipe in converted.items() if key not in shapes for source in recipe.sources}
    unread = [key for key in weights if key in unmatched or key not in read]
    statistics = [key for key in unread if key in _STATISTICS and getattr(model.config, key, None) is not None]
    unknown = [key for key in unread if key not in statistics and not _can_ignore(model, key)]
    faults = [f"{some_of(unknown)} fits no layer"] if unknown else []
    faults += [f"{key} is not the config's" for key in statistics if not _equals(weights[key], model.config[key])]
    if wrong := [key for key, recipe in recipes.items() if _squeezed(recipe.shape) != _squeezed(shapes[key])]:
        source, found, wanted = next(iter(recipes[wrong[0]].sources)), recipes[wrong[0]].shape, shapes[wrong[0]]
        faults.append(f"{source} gives {wrong[0]} the shape {list(found)}, where the config has {list(wanted)}")
    ties = tied_names(model)
    missing = [
        key for key in shapes if recipes.keys().isdisjoint(ties[key]) and not key.endswith("num_batches_tracked")
    ]
    absent = tuple(_absent_modules(model, set(missing)))
    missing = [key for key in missing if not key.startswith(tuple(f"{path}." for path in absent))]
    return Match(weights, recipes, absent, tuple(missing), tuple(faults))


def _equals(stored: StoredWeight, values: list[float]) -> bool:
    """Whether a stored tensor holds these values, allowing for their rounding to 16 bits."""
    found, wanted = stored.data.read().flatten().float(), torch.tensor(values, dtype=torch.float32)
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-2, atol=1e-4)


def _can_ignore(model: Component, key: str) -> bool:
    if key in _MARKERS:
        return bool(getattr(model.config, _MARKERS[key], False))
    if not {*key.split(".")}.isdisjoint(_VISION) and not hasattr(model.config, "vision_config"):
        return True  # the pipeline uses only the language model
    return is_unused(key) or any(re.search(p, key) for p in model._keys_to_ignore_on_load_unexpected or ())


def _absent_modules(model: Component, missing: Collection[str]) -> Iterator[str]:
    """Yield the modules of a language model that the file omits entirely and that a pipeline can do without.

    Pipelines read hidden states, so ComfyUI's files omit the head, the last layers and final norm, and a vision tower.
    """
    if not missing or not hasattr(model, "base_model_prefix"):
        return

    def is_absent(path: str) -> bool:
        return all(f"{path}.{key}" in missing for key in model.get_submodule(path).state_dict())

    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if path.rpartition(".")[2] in ("lm_head", *_VISION) and is_absent(path):
            yield path
        elif all(hasattr(module, name) for name in ("embed_tokens", "layers", "norm")):
            for last in [f"{prefix}norm", *(f"{prefix}layers.{n}" for n in range(len(module.layers) - 1, 0, -1))]:
                if is_absent(last):
                    yield last
                elif last != f"{prefix}norm":
                    break


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drop axes of length 1, in which files differ, as when a linear layer was saved as a 1 x 1 convolution."""
    return [size for size in shape if size != 1]
