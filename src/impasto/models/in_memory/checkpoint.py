"""The checkpoint of a pipeline in memory. It reads the user's objects where another checkpoint reads files."""

import copy
import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import diffusers
import torch

from impasto.errors import ImpastoError, ModelError, RequestError, one_line
from impasto.models import modular
from impasto.models.checkpoint import Checkpoint, settings_of
from impasto.models.components import Role, role_of
from impasto.models.controls.pipelines import control_component
from impasto.models.devices import DTYPES, choose_device, out_of_memory
from impasto.models.families import family_of
from impasto.models.in_memory.components import Pipeline, UserModules, modules_of, pipelines_in
from impasto.models.in_memory.copies import is_plain, unwrapped
from impasto.models.in_memory.options import APPLIED, refuse_inapplicable
from impasto.models.in_memory.snapshot import Snapshot, containers_of
from impasto.models.memory.offload import FLAGS, LAYERWISE_FLAGS, offload_role
from impasto.models.pipeline_classes import named_class
from impasto.models.presets import Preset
from impasto.options import OFFLOAD_FIELDS, ModelOptions, Precision

_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


class PipelineCheckpoint(Checkpoint):
    """A user's pipeline as it was at one moment. `options` has its own device, precisions and offload filled in."""

    is_file = is_demo = on_hub = False
    pipeline: Any

    def __init__(self, options: ModelOptions, pipeline: object) -> None:
        if not isinstance(pipeline, Pipeline):
            remedy = "give one, or give a model's name to Engine.from_pretrained"
            raise ModelError(f"a {type(pipeline).__name__} is not a diffusers pipeline; {remedy}")
        refuse_inapplicable(options)
        self.pipeline, self._asked = pipeline, options
        self.name = self.base = self.served_name = type(pipeline).__name__
        if (named := options.pipeline_class_name) not in (None, self.name):
            remedy = f"give the result of {named_class(named).__name__}.from_pipe, or drop it"
            raise RequestError(f"the pipeline in memory is a {self.name}; {remedy}", "pipeline_class_name")
        self.is_modular = isinstance(pipeline, diffusers.ModularPipeline)
        self.two_stages = options.upsampler_path is not None
        self.denoiser_files = []
        with self.loading():
            self.modules = UserModules(pipeline)
            self._read_configuration()
            self.own_device = _execution_device(pipeline)
            self._own = self._own_options()
        given = {field: getattr(options, field) for field in options.model_fields_set} | self._forced_options()
        if given.get("device") == "auto":
            del given["device"]
        if "dit_precision" in given and self.vae_names:
            given.setdefault("vae_precision", self.family.vae_precision or given["dit_precision"])
        self.options = options.model_copy(update=self._own | given)

    def _read_configuration(self) -> None:
        pipeline = self.pipeline
        self._snapshot = Snapshot(_containers(pipeline))
        self.state_id = uuid.uuid4().hex
        config = {key: list(value) if type(value) is tuple else value for key, value in pipeline.config.items()}
        registered = {key: vars(pipeline).get(key) for key, value in config.items() if _is_component_entry(value)}
        found = {name: unwrapped(part) for name, part in (registered | self.modules.by_name).items()}
        self.objects = {name: part for name, part in found.items() if part is not None}
        self.components = {name: [type(p).__module__, type(p).__name__] for name, p in self.objects.items()}
        self.index = config | self.components | {"_class_name": self.name}
        self.pipeline_class = modular.adapted_class(type(pipeline), pipeline) if self.is_modular else type(pipeline)
        self.scheduler, self.scheduler_config = _scheduler_of(pipeline)
        # The defaults are the pipeline's own, as the user knows them from calling it.
        steps = {"num_inference_steps": len(sigmas)} if (sigmas := config.get("sample_sigmas")) else {}
        self.preset = Preset("the schedule in the pipeline's config", steps)
        families = [family_of(each.__name__, self.index) for each in type(pipeline).__mro__]  # for a user's subclass
        self.family = next((family for family in families if family.prefix), families[0])
        if not self._asked.dit_precision:  # the pipeline's own precision is never refused
            self.family = replace(self.family, takes_bf16=True)
        self._check_two_stages()

    def has_changed(self) -> bool:
        """Whether the pipeline's attributes, schedulers or guiders have changed. `modules` tells about its modules."""
        return self._snapshot.has_changed()

    def read_again(self) -> Self:
        """Return the checkpoint of the pipeline as it is now. Its modules must not have changed."""
        changed = copy.copy(self)
        with self.loading():
            changed._read_configuration()
        return changed

    def open_again(self) -> Self:
        return type(self)(self._asked, self.pipeline)

    @property
    def given_options(self) -> dict[str, Any]:
        return {field: getattr(self._asked, field) for field in self._asked.model_fields_set - {"model_path"}}

    @property
    def fingerprint(self) -> str:
        return self.modules.fingerprints[0]

    def has_fingerprint(self, fingerprint: str) -> bool:
        return fingerprint in self.modules.fingerprints

    @property
    def moves(self) -> bool:
        """Whether the engine places its copies, which otherwise stay where the user has put the weights."""
        is_offloaded = self.modules.offloaded or any(getattr(self.options, field) for field in OFFLOAD_FIELDS)
        return bool(is_offloaded) or choose_device(self.options.device) != self.own_device

    @property
    def holds_device_memory(self) -> bool:
        """Whether the pipeline itself has weights on a GPU, which the engine cannot free."""
        return any(map(_is_on_gpu, self.modules.by_name.values()))

    def config_of(self, component: str) -> dict[str, Any]:
        config: Any = getattr(self.objects.get(component), "config", None) or {}
        config = config.to_dict() if hasattr(config, "to_dict") else config
        return {key: value for key, value in config.items() if value is not None} if isinstance(config, dict) else {}

    def stored_bytes(self, component: str) -> int:
        module = self.modules.by_name.get(component)
        return sum(weight.nbytes for weight in module.parameters() if is_plain(weight)) if module else 0

    def changing_options(self, name: str) -> list[str]:
        """Return the options that change or move the layers of a component."""
        role = role_of(name, type(self.objects[name]))
        return [field for field, roles in APPLIED.items() if role in roles and self._changes(name, field)]

    def check_own_options(self) -> None:
        self._refuse_second_attachments()
        for name, module in self.modules.by_name.items():
            for field in self.changing_options(name):
                self._refuse_if_wrapped(name, field)
                if name in self.modules.quantized and field.endswith(("quantization", "precision")):
                    raise RequestError(f"the pipeline's {name} is quantized already; drop it", field)
                if name in self.modules.opaque and field in ("device", *OFFLOAD_FIELDS):
                    cause = f"would move the quantized weights of the pipeline's own {name}"
                    raise RequestError(f"{cause}; drop it, and move or offload the pipeline itself", field)
            role = offload_role(name, type(unwrapped(module)))
            for field in (flags[role] for flags in (FLAGS, LAYERWISE_FLAGS) if role in flags):
                if getattr(self._asked, field) and _is_on_gpu(module) and name not in self.modules.offloaded:
                    cause = f"would free nothing, as the pipeline keeps its {name} on the GPU"
                    raise RequestError(f"{cause}; move the pipeline to the CPU, and give the GPU as device", field)

    def check_loras(self) -> None:
        roles: tuple[Role, ...] = ("denoiser", "text encoder")
        for name in self.modules.wrapped:
            if role_of(name, type(self.objects[name])) in roles:
                self._refuse_if_wrapped(name, "lora_path")

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except ImpastoError:
            raise
        except Exception as error:
            remedy = "free some memory, or offload it" if out_of_memory(error) else "check that calling it works"
            raise ModelError(f"cannot use this {self.name} ({one_line(error, 300)}); {remedy}") from error

    def _changes(self, name: str, field: str) -> bool:
        value = getattr(self.options, field)
        if field == "device":
            return choose_device(value) != self.own_device
        if field.endswith("precision"):
            is_asked = self._asked.dit_precision or value != self._own[field]
            is_for_it = (field == "vae_precision") == (name in self.vae_names)
            return bool(is_asked and is_for_it) and value != self._precision([name])
        return value not in (False, self._own.get(field, ModelOptions.model_fields[field].default))

    def _refuse_second_attachments(self) -> None:
        """Refuse to attach what would replace the pipeline's own."""
        if self.options.controlnet_path and control_component(type(self.pipeline)):
            raise RequestError("the pipeline has a ControlNet already; give it all of them", "controlnet_path")
        layers = (layer for module in self.modules.by_name.values() for layer in module.modules())
        if self.options.ip_adapter_path and any("to_k_ip" in layer._modules for layer in layers):
            cause = "the pipeline has an IP-Adapter already"
            raise RequestError(f"{cause}; give all of them to its load_ip_adapter", "ip_adapter_path")

    def _refuse_if_wrapped(self, name: str, field: str) -> None:
        if wrapper := self.modules.wrapped.get(name):
            cause = f"would change the pipeline's own {name}, which has {wrapper} and so cannot be copied"
            raise RequestError(f"{cause}; drop one (the engine has offload and compiling options of its own)", field)

    def _own_options(self) -> dict[str, object]:
        """Return the options that describe the pipeline as it is."""
        roles = {name: offload_role(name, type(self.objects[name])) for name in self.modules.by_name}
        denoisers = [name for name, role in roles.items() if role == "denoiser"] or list(roles)
        own: dict[str, object] = {"device": str(self.own_device), "dit_precision": self._precision(denoisers)}
        own["vae_precision"] = self._precision(self.vae_names) if self.vae_names else None
        # accelerate's hooks expect the components in the order of one request, so the engine's offload replaces them.
        offloaded = self.modules.offloaded if self.own_device.type != "cpu" else ()
        return own | {FLAGS[role]: True for name in offloaded if (role := roles[name])}

    def _forced_options(self) -> dict[str, object]:
        # A module that is not copied can change in ways that no snapshot shows, as a callback can change it.
        is_shared = any(offload_role(name, type(self.objects[name])) == "text encoder" for name in self.modules.wrapped)
        return {"auto_offload": False} | ({"embedding_cache_mb": 0} if is_shared else {})

    def _precision(self, names: list[str]) -> Precision:
        modules = [self.objects[name] for name in names]
        declared = (getattr(module, "dtype", None) for module in modules)  # it leaves out layers kept in float32
        dtypes = itertools.chain(declared, (weight.dtype for module in modules for weight in module.parameters()))
        return next((_PRECISIONS[dtype] for dtype in dtypes if dtype in _PRECISIONS), "fp32")


def has_run_state(name: str, part: object) -> bool:
    """Whether an attribute of a pipeline is a scheduler or a guider, which calls change."""
    return "guider" in name or ("scheduler" in name and callable(getattr(part, "step", None)))


def _containers(pipeline: object) -> Iterator[Any]:
    for each in pipelines_in(pipeline):
        for owner in (each, *(part for name, part in vars(each).items() if has_run_state(name, part))):
            yield from containers_of(owner)


def _is_component_entry(value: object) -> bool:
    return isinstance(value, list) and len(value) in (2, 3) and all(isinstance(part, str | None) for part in value[:2])


def _scheduler_of(pipeline: object) -> tuple[tuple[str, dict[str, Any]], dict[str, Any]]:
    """Return the attached scheduler as `Checkpoint.scheduler` describes one, and its config."""
    if (scheduler := getattr(pipeline, "scheduler", None)) is None:
        return ("", {}), {}
    saved = config if isinstance(config := getattr(scheduler, "config", None), dict) else {}
    defaulted = saved.get("_use_default_values", ())
    config = {key: value for key, value in saved.items() if not key.startswith("_") and key not in defaulted}
    return (type(scheduler).__name__, settings_of(type(scheduler), saved)), config


def _execution_device(pipeline: Any) -> torch.device:
    try:
        device: torch.device = pipeline._execution_device
    except (AttributeError, ValueError):  # a subclass may have plain torch modules, or others than it declares
        weights = (weight for part in modules_of(pipeline).values() for weight in part.parameters())
        device = next((weight.device for weight in weights if not weight.is_cpu), torch.device("cpu"))
    if device.type not in ("cpu", "cuda", "mps"):
        raise ModelError(f"the pipeline is on {device}; move it to a CPU, a CUDA GPU or MPS")
    return choose_device(str(device) if device.type == "cuda" else device.type)


def _is_on_gpu(module: torch.nn.Module) -> bool:
    return any(not (weight.is_cpu or weight.is_meta) for weight in module.parameters())
