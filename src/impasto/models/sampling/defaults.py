"""Fills in the fields that a request leaves out, from the load options and then from the checkpoint's preset."""

from collections.abc import Mapping
from typing import Any

from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.schedulers import SHIFTS, named_scheduler

FROM_LOAD, FROM_PIPELINE = "the options given when loading", "the pipeline"
_SCHEDULES = ("sigmas", "timesteps")
_SHIFT_SETTINGS = {*SHIFTS, "use_dynamic_shifting"}


class Defaults:
    """Adds default values to a draft, and records in `sources` where each came from.

    A default is skipped if it conflicts with anything in the request, so that it never causes a refusal.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, self._values, self._extras, self._signature = draft, draft.values, draft.extras, draft.signature
        self.sources: dict[str, str] = {}

    def fill(self, loaded: Mapping[str, Any]) -> None:
        """Apply `loaded`, the sampling options given when loading, and then the checkpoint's preset."""
        values, preset = self._values, self._draft.checkpoint.preset
        if values.get("scheduler") in (None, loaded.get("scheduler")):  # a config applies only to its own scheduler
            self._add_config(loaded.get("scheduler_config", {}), FROM_LOAD)
        self._add(loaded, FROM_LOAD)
        self._add(preset.values, preset.source)
        scheduler = named_scheduler(values.get("scheduler"), self._draft.checkpoint)
        config = {key: value for key, value in preset.scheduler_config.items() if key in scheduler.settings}
        own_shift = "flow_shift" in values or values.get("scheduler_config", {}).keys() & _SHIFT_SETTINGS
        if preset.sigmas and not (own_shift or scheduler.is_other_class):
            self._add({"diffusers_kwargs": {"sigmas": list(preset.sigmas)}}, preset.source)
            config |= scheduler.unshifted() if self._extras.get("sigmas") == list(preset.sigmas) else {}
        self._add_config({key: v for key, v in config.items() if scheduler.settings[key] != v}, preset.source)
        scale = values.get("true_cfg_scale", self._signature.defaults.get("true_cfg_scale"))
        if "negative_prompt" in self.sources and values["negative_prompt"] and scale is not None and scale <= 1:
            del values["negative_prompt"], self.sources["negative_prompt"]

    def _add(self, defaults: Mapping[str, Any], source: str) -> None:
        values, extras = self._values, self._extras
        for field, value in defaults.items():
            if field not in (*values, "diffusers_kwargs", "scheduler_config") and self._applies(field):
                values[field], self.sources[field] = value, source
        has_schedule = not extras.keys().isdisjoint(_SCHEDULES)
        for key, value in defaults.get("diffusers_kwargs", {}).items():
            other_steps = key in _SCHEDULES and (has_schedule or values.get("num_inference_steps") != len(value))
            if key in self._signature.defaults and key not in extras and not other_steps:
                extras[key], self.sources[key] = value, source

    def _applies(self, field: str) -> bool:
        if field == "strength" and "image_path" not in self._values:
            return False
        sets_shift = self._values.get("scheduler_config", {}).keys() & _SHIFT_SETTINGS or "timesteps" in self._extras
        if field == "flow_shift" and sets_shift:
            return False
        return f"{field}_embeds" not in self._extras and self._draft.takes(field)

    def _add_config(self, config: Mapping[str, object], source: str) -> None:
        given = self._values.get("scheduler_config", {})
        overridden = {*given, *(_SHIFT_SETTINGS if "flow_shift" in self._values else ())}
        if added := {key: value for key, value in config.items() if key not in overridden}:
            self._values["scheduler_config"] = added | given
            self.sources |= {f"scheduler_config.{key}": source for key in added}
