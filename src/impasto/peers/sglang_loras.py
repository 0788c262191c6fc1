"""The LoRAs that SGLang's `set_lora` and its companions choose for a generator's later requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.models.components import parts_for
from impasto.models.lora.registry import ALL, LoraChoice, lora_choices
from impasto.request import Request

_DEFAULT_NICKNAME = "default"  # SGLang's, for a LoRA that is given when loading


class _Active(NamedTuple):
    nickname: str
    choice: LoraChoice
    scale: float


class ActiveLoras:
    """The LoRAs of requests that choose none. As in SGLang, a change to one denoiser's leaves the other's alone."""

    def __init__(self, processor: RequestProcessor) -> None:
        self._registry, self._denoisers = processor.loras, parts_for(processor.checkpoint, "denoiser")
        defaults, names = self._registry.admit(Request()), {c: name for name, c in self._registry.nicknames.items()}
        pairs = zip(lora_choices(defaults), defaults.lora_scale or [], strict=True)
        self._active = [_Active(names.get(choice, _DEFAULT_NICKNAME), choice, scale) for choice, scale in pairs]
        self._known = {each.nickname: each.choice for each in self._active}
        self._has_changed = False

    @property
    def request_fields(self) -> dict[str, object]:
        """The LoRA fields of a request, or none while the engine's own defaults hold."""
        return _fields(self._active) if self._has_changed else {}

    def set(self, nicknames: object, paths: object, targets: object, strengths: object) -> None:
        """Put these LoRAs in the place of those that their targets have. One without a path must be known already."""
        names = Request.parse({"lora_nickname": nicknames}).lora_nickname or []
        given = {"lora_path": paths, "target": targets, "strength": strengths}
        columns = [_for_each(names, value, field) for field, value in given.items()]
        new, kept = list[_Active](), self._active
        for name, path, target, strength in zip(names, *columns, strict=True):
            if path is None and name not in self._known:
                raise RequestError(f"no LoRA is named {name}; give its lora_path", "lora_nickname")
            choice = self._known[name] if path is None else LoraChoice(path)
            new.append(_Active(name, choice._replace(target=target), strength))
            kept = self._split(kept, target)[1]
        self._replace(kept + new)
        for each in self._active[len(kept) :]:
            self._known[each.nickname] = each.choice

    def scale(self, target: str, strength: float) -> None:
        """Give the LoRAs of a target this strength. At 0 they stay chosen, and have no effect."""
        inside, outside = self._split(self._active, target)
        self._replace(outside + [each._replace(scale=strength) for each in inside])

    def status(self) -> dict[str, Any]:
        """Return what SGLang's `list_loras` does, apart from how the LoRAs are applied."""
        active = {}
        for denoiser in self._denoisers:
            if loras := [each for each in self._split(self._active, denoiser)[0] if each.scale]:
                names, paths, scales = zip(*((e.nickname, e.choice.path, e.scale) for e in loras), strict=True)
                first = {"nickname": ",".join(names), "path": ",".join(paths), "strength": scales[0]}
                active[denoiser] = [first | {"nicknames": [*names], "strengths": [*scales]}]
        loaded = [{"nickname": name, "path": choice.path} for name, choice in self._known.items()]
        return {"loaded_adapters": loaded, "active": active}

    def _replace(self, loras: Sequence[_Active]) -> None:
        """Make these the active LoRAs, if a request could have them."""
        admitted = self._registry.admit(Request.parse(_fields(loras)))
        rows = zip(loras, lora_choices(admitted), admitted.lora_scale or [], strict=True)
        self._active = [_Active(each.nickname, choice, scale) for each, choice, scale in rows]
        self._has_changed = True

    def _split(self, loras: Sequence[_Active], target: str) -> tuple[list[_Active], list[_Active]]:
        """Return the LoRAs of a target, and the others. One that is for all denoisers may be divided."""
        if target not in (ALL, *self._denoisers):
            raise RequestError(f"should be one of {', '.join([ALL, *self._denoisers])}", "target")
        if target == ALL or len(self._denoisers) == 1:
            return [*loras], []
        divided = [
            each._replace(choice=each.choice._replace(target=part))
            for each in loras
            for part in (self._denoisers if each.choice.target in ("", ALL) else [each.choice.target])
        ]
        return [e for e in divided if e.choice.target == target], [e for e in divided if e.choice.target != target]


def _fields(loras: Sequence[_Active]) -> dict[str, object]:
    if not loras:
        return {"lora_path": []}
    return {
        "lora_path": [each.choice.source for each in loras],
        "lora_weight_name": [each.choice.weight_name for each in loras],
        "lora_target": [each.choice.target for each in loras],
        "lora_scale": [each.scale for each in loras],
    }


def _for_each(names: Sequence[object], value: object, field: str) -> list[Any]:
    values = [*value] if isinstance(value, list | tuple) else [value] * len(names)
    if len(values) != len(names):
        raise RequestError(f"has {len(values)} for {len(names)} LoRAs; give one for each", field)
    return values
