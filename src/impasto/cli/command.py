"""Reads a command's options from its flags, its config file and the environment, and reports every fault at once."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from impasto.accelerators.block_cache.load_sections import translate_sections
from impasto.accelerators.block_cache.settings import cache_config_errors, read_cache_file
from impasto.batch.options import BatchOptions, row_defaults
from impasto.cli.config import ConfigFile, merge_config, stored_options
from impasto.cli.flags import Parser, flag, hint_for_key
from impasto.errors import RequestError
from impasto.options import FOR_REPLICAS, ONLY_SERVED, ModelOptions, OutputOptions
from impasto.peers.tables import flattened, image_note, rules_for, without_idle_lora
from impasto.peers.variables import Variables, has_block_cache, is_cache_setting, peer_variables
from impasto.request import Request, warmup_for
from impasto.server.options import ADMIN_KEY_VARIABLE, KEY_VARIABLE, WEBHOOK_SECRET_VARIABLE, ServeOptions
from impasto.utils.problems import MAX_PROBLEMS, Problems, errors_in
from impasto.utils.rules import Translation, describe_notes, translate


def with_warmup(model: ModelOptions, request: Request, is_only_request: bool) -> ModelOptions:
    """Make a compiled model warm up with the shapes of the request that is known, and not with its own defaults."""
    if not model.compiling_option or model.warmup_request is not None:
        return model
    return model.model_copy(update={"warmup_request": warmup_for(request.given(), is_only_request=is_only_request)})


def with_secrets(values: Mapping[str, object]) -> dict[str, object]:
    """Return a server's options, with each secret that they leave out taken from its environment variable."""
    variables = {"api_key": KEY_VARIABLE, "admin_key": ADMIN_KEY_VARIABLE, "webhook_secret": WEBHOOK_SECRET_VARIABLE}
    given = {name: value for name, value in values.items() if value is not None}
    return {name: os.environ.get(variable) for name, variable in variables.items()} | given


class CommandReader:
    """Reads the options of `generate` or `serve`, which may be written as for SGLang Diffusion or vLLM-Omni."""

    def __init__(self, parser: Parser) -> None:
        self.notes: list[str] = []  # for the user: options that have no effect, and what variables did
        self._parser, self._fields = parser, parser.fields
        self._problems = Problems()
        self._origins: dict[str, str] = {}  # the peer's name that a field was given under

    def read(self, words: Sequence[str], config: ConfigFile | None) -> dict[str, object]:
        """Return the options by field name, or raise one error with all that can be told without the model."""
        return self.checked(self._given(words, config), is_repeat=bool(config and config.is_media))

    def read_shared(self, words: Sequence[str], config: ConfigFile | None) -> dict[str, object]:
        """Return the options beside --models. The environment's variables are left for each model to apply."""
        values = self._given(words, config)
        self._check_values(values)
        return values

    def translated(self, entry: Mapping[str, object]) -> dict[str, object]:
        """Return the options of a model in a --models file by field name. `checked` raises their faults."""
        found = translate(flattened(entry), rules_for(self._fields, is_file=True))
        self._problems.add(*found.errors)
        for name in self._take_foreign(found):
            cause = f"no such option; {hint_for_key(name, entry.get(name), self._fields)}"
            origin = found.origins.get(name)
            self._problems.add(RequestError(self._not_here(name), origin) if origin else RequestError(cause, name))
        self.notes += describe_notes(found.notes)
        self._origins |= found.origins
        return found.values

    def checked(self, values: Mapping[str, object], is_repeat: bool = False) -> dict[str, object]:
        """Apply the environment's variables to one model's options, and raise every fault found so far."""
        values = self._with_variables(without_idle_lora(values), is_repeat)
        if "model_path" not in values and not self._problems.errors:  # else a refused flag may have taken the model
            self._problems.add(RequestError("is required; give it a value", "model_path"))
        self._check_values(values)
        self.notes += image_note(values)
        return values

    def _given(self, words: Sequence[str], config: ConfigFile | None) -> dict[str, object]:
        values, stored = self._typed(words), dict[str, object]()
        if config is not None:
            with self._problems.collecting():
                stored = self._stored(config)
        with self._problems.collecting():
            values = merge_config(values, config, stored)
        return values

    def _check_values(self, values: Mapping[str, object]) -> None:
        for error in self._invalid(values):
            origin = self._origins.get(error.field or "")
            self._problems.add(RequestError(error.reason, origin) if origin else error)
        self._check_cache_file(values.get("cache_dit_config"))
        self._problems.raise_all()

    def _typed(self, words: Sequence[str]) -> dict[str, object]:
        rules = rules_for(self._fields)
        found = translate(self._parser.parse_with_rules(words, rules, self._problems), rules)
        self._problems.add(*(RequestError(error.reason, flag(error.field or "")) for error in found.errors))
        self.notes += describe_notes({flag(name): note for name, note in found.notes.items()})
        for name in self._take_foreign(found, ("config", "media")):
            self._problems.add(RequestError(self._not_here(name), flag(found.origins.get(name, name))))
        self._origins |= {name: flag(origin) for name, origin in found.origins.items()}
        return found.values

    def _stored(self, config: ConfigFile) -> dict[str, object]:
        if config.is_media:
            return stored_options(config, self._fields)
        given = {name: value for name, value in stored_options(config, None).items() if value is not None}
        found = translate(flattened(given), rules_for(self._fields, is_file=True))
        faults = [f"{error.field}, which {error.reason}" for error in found.errors]
        for name in self._take_foreign(found)[:MAX_PROBLEMS]:
            if name in found.origins or name in FOR_REPLICAS:
                faults.append(f"{found.origins.get(name, name)}, which {self._not_here(name)}")
            else:
                faults.append(f"{name}, which is no option here; {hint_for_key(name, given.get(name), self._fields)}")
        self._problems.add(*(RequestError(f"{config.path} sets {fault}", "config") for fault in faults))
        self.notes += describe_notes(found.notes)
        return found.values

    def _take_foreign(self, found: Translation, others: Collection[str] = ()) -> list[str]:
        """Remove the values that this command does not take, and return their names."""
        names = [name for name in found.values if name not in (*self._fields, *others, "cache_dit_params")]
        for name in names:
            del found.values[name]
        return names

    def _not_here(self, name: str) -> str:
        return ONLY_SERVED if name in FOR_REPLICAS else f"is not for `{self._parser.prog}`; drop it"

    def _with_variables(self, values: Mapping[str, object], is_repeat: bool) -> dict[str, object]:
        """Apply the environment's variables, unless an output is being made again from its record."""
        variables = peer_variables(os.environ)
        if is_repeat:
            self.notes += describe_notes(dict.fromkeys(variables, "the output's record sets the options"))
        applied = Variables(values, {} if is_repeat else variables)
        self._problems.add(*applied.errors)
        self.notes += applied.reports
        if not (is_repeat or has_block_cache(applied.values)):
            idle = dict.fromkeys(filter(is_cache_setting, variables), "they count only with --enable-cache-dit")
            self.notes += describe_notes(idle)
        return applied.values

    def _invalid(self, values: Mapping[str, object]) -> Iterator[RequestError]:
        if values.get("requests") is None:
            yield from errors_in(Request, Request.pick(values))
        else:
            with self._problems.collecting():
                row_defaults(Request.pick(values))
        yield from errors_in(ModelOptions, {"model_path": "-"} | ModelOptions.pick(values))
        if "api_key" in self._fields:  # some of a server's options need a secret
            values = with_secrets(values)
        for schema in (OutputOptions, BatchOptions, ServeOptions):
            yield from errors_in(schema, schema.pick(values))
        if isinstance(settings := values.get("cache_config"), Mapping):
            yield from (RequestError(str(error), "cache_config") for error in cache_config_errors(settings))

    def _check_cache_file(self, source: object) -> None:
        if source is None or (isinstance(source, str) and Path(os.path.expanduser(source)).is_fifo()):
            return  # a pipe can be read only once, which the engine does
        with self._problems.collecting():
            self.notes += describe_notes(translate_sections(read_cache_file(source)).notes)
