"""A worker's copy of the LoRAs and plans that an admin has added."""

from collections.abc import Callable, Iterator

from impasto.accelerators.forecast.plan import Plan, PlanSet
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.models.lora.registry import Lora, lora_choices
from impasto.request import Request
from impasto.server.protocol import Addition, Data, JobSpec


class Additions:
    """The additions by id. A job gets only those whose ids it carries. In the engine, a LoRA's nickname is its id."""

    def __init__(self, processor: RequestProcessor) -> None:
        self._processor = processor
        self._loaded: dict[str, tuple[Addition, Lora | Plan | PlanSet]] = {}

    def names(self, kind: str) -> list[str]:
        return [addition.name for addition, _ in list(self._loaded.values()) if addition.kind == kind]

    def plans_for(self, spec: JobSpec) -> dict[str, Plan | PlanSet]:
        return {addition.name: plan for addition, plan in self._of(spec) if not isinstance(plan, Lora)}

    def nicknames_for(self, spec: JobSpec) -> dict[str, str]:
        """Return the engine's nickname for each added LoRA of a job, by the name that its client knows."""
        return {addition.name: addition.id for addition, _ in self._of(spec) if addition.kind == "lora"}

    def add_plan(self, addition: Addition, plan: Plan | PlanSet) -> None:
        self._loaded[addition.id] = addition, plan

    def add_lora(self, addition: Addition, check: Callable[[Lora], None] | None) -> Data:
        """Register a LoRA unless `check` refuses its weights, and return its entry for the model card."""
        fields = {"lora_path": addition.source, "lora_weight_name": addition.weight_name or None}
        request = Request.parse(fields | {"lora_target": addition.target, "lora_nickname": addition.id})
        (choice,) = lora_choices(self._processor.admit_loras(request))
        try:
            lora = choice.lora()
            if check:
                if addition.scale and self._processor.loras.has_other_nickname(addition.id):
                    cause = "this LoRA has another name already, and a request cannot take it twice"
                    raise RequestError(f"{cause}; turn that one on with /v1/set_lora, or leave this at 0", "scale")
                check(lora)
        except BaseException:
            self._processor.loras.forget(addition.id)
            raise
        self._loaded[addition.id] = addition, lora
        return {"name": addition.name, "scale": addition.scale} | ({"target": choice.target} if choice.target else {})

    def remove(self, id: str) -> Lora | None:
        """Forget an addition, and return its LoRA if it is one."""
        _, loaded = self._loaded.pop(id, (None, None))
        self._processor.loras.forget(id)
        return loaded if isinstance(loaded, Lora) else None

    def _of(self, spec: JobSpec) -> Iterator[tuple[Addition, Lora | Plan | PlanSet]]:
        for id in spec.additions:
            if (found := self._loaded.get(id)) is None:
                raise RequestError("an added LoRA or plan of this job no longer loads; ask an admin to add it again")
            yield found
