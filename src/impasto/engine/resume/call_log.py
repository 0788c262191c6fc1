"""The log of one run's denoiser calls.

Nothing of the pipeline is saved. A resumed run starts from the beginning, and its calls are answered from the log, so
the noise scheduler, the generator, the accelerators and the pipeline's own variables all come to be as they were.
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
import torch

from impasto.accelerators.block_cache.notes import CacheNote, calls_to_repeat
from impasto.engine.metrics import ForwardPass
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.engine.resume.job_log import JobLog
from impasto.engine.resume.packing import NotPlainError, Packed, PackedTensor, pack, pack_tensor, unpack
from impasto.engine.resume.watching import are_alike, are_equal, samples_of, state_of
from impasto.engine.resume.writer import GroupWriter
from impasto.errors import GenerationError, one_line
from impasto.models.devices import out_of_memory
from impasto.models.model import Model
from impasto.utils.tensors import quantizes_activations

RunCall = Callable[[DenoiserCall], object]

_log = logging.getLogger(__name__)
_MAX_QUIET_REPEATS = 4  # beyond these, and a tenth of the calls, the job warns of the calls that it made again


class _Entry(msgspec.Struct, array_like=True):
    """One call that the denoiser has computed."""

    identity: str
    step: int
    steps: int | None
    samples: list[PackedTensor]  # of its arguments
    output: Packed  # None if it is not plain data
    has_effects: bool  # it changed something, drew noise or returned an object, so its output cannot take its place
    is_stock: bool  # it ran only diffusers' own code
    skipped_blocks: int
    cache: tuple[int, CacheNote] | None  # with the number of the block cache's history that it used


class CallLog:
    """Answers a run's first calls from the entries of an earlier attempt, and writes an entry for each later one."""

    def __init__(self, job: JobLog, output: int, model: Model, refusal: str | None = None) -> None:
        """With a `refusal`, which says why they cannot be used, the earlier entries are ignored."""
        self.resumed_from_step: int | None = None
        self._job, self._output, self._model, self._refusal = job, output, model, refusal
        self._is_rough = False  # the model's results differ between processes by more than its dtype's rounding
        self._pending = deque(self._read() if job.saved is not None and not refusal else ())
        self._found = self._calls = len(self._pending)
        self._writer = GroupWriter(job, output, resumes=self._found > 0)
        self._to_repeat = _to_repeat(self._pending)
        self._repeated = 0
        self._histories: dict[Hashable, int] = {}
        self._has_diffusers_cache = functools.cache(_has_diffusers_cache)  # a look at every layer is slow
        self._first_difference: int | None = None  # the step at which a check passed only within rounding
        self._is_writing = True
        self._has_computed = False  # a call beyond the earlier entries

    @property
    def reached(self) -> tuple[int, int | None] | None:
        """The finished and the expected steps at the last of the earlier entries, until the run has passed it."""
        return (self._pending[-1].step, self._pending[-1].steps) if self._pending else None

    @property
    def warnings(self) -> list[str]:
        if self._job.saved is None:
            return []
        if self._refusal:
            return [f"the job was interrupted, and started over, as {self._refusal}"]
        remarks = []
        if self._repeated > max(_MAX_QUIET_REPEATS, self._calls / 10):
            remarks.append(f"repeated {self._repeated} denoiser calls to rebuild their state")
        if self._first_difference is not None:
            cause = f"step {self._first_difference} came out close to its checkpoint, but not equal"
            remarks.append(f"may differ slightly from an unbroken run, as {cause}")
        return [f"the job was interrupted, and {remark}" for remark in remarks]

    def reason_to_start_over(self, error: Exception) -> str | None:
        """Return why the run should start again without the earlier entries, if its error may come from using them."""
        if not self._found or self._has_computed or out_of_memory(error.__cause__ or error):
            return None
        return self._refusal or "the pipeline failed on the outputs in its checkpoints"

    def answer(
        self, call: DenoiserCall, share: float, step: int, steps: int | None, run: RunCall
    ) -> tuple[object, ForwardPass]:
        """Return a call's output. `run` computes it, or only takes note of a call that has its output already."""
        if obstacle := self._obstacle(call):
            self._is_writing, self._refusal = False, None if self._found else obstacle
        if self._pending:
            return self._replay(call, share, step, run)
        self.note_resumed(step)
        output = self._run_and_write(call, step, steps, run) if self._is_writing else run(call)
        self._has_computed = True
        return output, ForwardPass(share, call.skipped_blocks)

    def note_resumed(self, step: int) -> None:
        """Note that the earlier entries have brought the run as far as this step."""
        if self._job.saved is not None and self.resumed_from_step is None:
            self.resumed_from_step = step if self._found else 0
            self._job.on_resumed(self.resumed_from_step)

    def _read(self) -> list[_Entry]:
        assert self._job.saved is not None
        if not any(self._job.saved.values()):
            self._refusal = "it had no checkpoint"
        try:
            entries = [entry for data in self._job.saved.get(self._output, ()) for entry in _decode(data)]
        except msgspec.DecodeError:
            self._refusal = "its checkpoints are from another version"
            return []
        if any(entry.identity != self._job.identity for entry in entries):
            self._refusal = "the model, its options or defaults, its LoRAs or a library's version had changed"
            return []
        self._is_rough = self._model.autotuner is not None or any(map(quantizes_activations, self._model.held.values()))
        return entries

    def _replay(self, call: DenoiserCall, share: float, step: int, run: RunCall) -> tuple[object, ForwardPass]:
        entry, device = self._pending[0], self._model.device
        samples = [unpack(sample, device) for sample in entry.samples]
        if entry.step != step or not self._matches(samples_of((call.args, call.kwargs)), samples, self._is_rough):
            raise self._refuse(f"the pipeline's inputs to the denoiser at step {step} were not those of its checkpoint")
        if entry.cache and (cache := call.block_cache):
            self._history_of(call)
            cache.follow(entry.cache[1])
        logged, index = unpack(entry.output, device), self._found - len(self._pending)
        if index not in self._to_repeat:
            call.output = logged
            run(call)
            self._pending.popleft()
            return logged, ForwardPass(share, entry.skipped_blocks, is_restored=True)
        output = run(call)
        if logged is not None and not self._matches(output, logged, self._is_rough or call.attention is not None):
            raise self._refuse(f"the denoiser's output at step {step} was not that of its checkpoint")
        self._pending.popleft()
        self._repeated += 1
        return output if logged is None or entry.has_effects else logged, ForwardPass(share, call.skipped_blocks)

    def _matches(self, found: object, logged: object, is_rough: bool) -> bool:
        if are_equal(found, logged):
            return True
        if self._first_difference is None:
            self._first_difference = self._pending[0].step
        return are_alike(found, logged, is_rough)

    def _obstacle(self, call: DenoiserCall) -> str | None:
        """Name any state inside the forward pass that no log can rebuild."""
        if patch := next((patch for patch in call.patches if patch is not call.block_cache), None):
            return f"the accelerator {patch.name} patches the denoiser"
        is_enabled = call.attributes.get("_cache_config") or vars(call.denoiser).get("_cache_config")
        if is_enabled or self._has_diffusers_cache(call.denoiser):
            return "the pipeline turns on one of diffusers' caches"
        return None

    def _refuse(self, reason: str) -> GenerationError:
        self._refusal = reason
        return GenerationError(reason)

    def _run_and_write(self, call: DenoiserCall, step: int, steps: int | None, run: RunCall) -> object:
        state = call.torch_state
        watched = *call.args, *call.kwargs.values(), call.attributes, *map(vars, state.own_processors), state.generators
        with self._stopping_on_error():
            samples, before = samples_of((call.args, call.kwargs)), state_of((*watched, *_own_state(call.denoiser)))
        output = run(call)
        if self._is_writing:
            with self._stopping_on_error():
                packed, inputs = _packed_or_none(output), list(map(pack_tensor, samples))
                has_effects = packed is None or state_of((*watched, *_own_state(call.denoiser))) != before
                note = (self._history_of(call), call.block_cache.note()) if call.block_cache else None
                facts = has_effects, _is_stock(call), call.skipped_blocks, note
                self._write(_Entry(self._job.identity, step, steps, inputs, packed, *facts))
        return output

    def _write(self, entry: _Entry) -> None:
        self._calls += 1
        self._writer.add(entry, self._calls, may_hold=entry.step + 1 != entry.steps)  # no write follows the last step
        self._is_writing = not self._writer.is_full

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Checkpoints must never fail a job, whatever kind of tensor its denoiser takes."""
        try:
            yield
        except Exception as error:
            _log.warning("A job keeps no more checkpoints (%s: %s)", type(error).__name__, one_line(error))
            self._is_writing = False

    def _history_of(self, call: DenoiserCall) -> int:
        assert call.block_cache is not None
        info = call.block_cache.step_info
        return self._histories.setdefault((info.loop, info.denoiser, info.branch), len(self._histories))


_decode = msgspec.msgpack.Decoder(list[_Entry]).decode


def _to_repeat(entries: Sequence[_Entry]) -> set[int]:
    """Return the positions of the calls that a resumed run must compute again."""
    required = {position for position, entry in enumerate(entries) if entry.has_effects}
    if entries and not entries[-1].is_stock:  # other code may keep state of its own, which a repeat would show
        required.add(len(entries) - 1)
    return calls_to_repeat([entry.cache for entry in entries], required)


def _packed_or_none(output: object) -> Packed:
    try:
        return pack(output)
    except NotPlainError:
        return None


def _own_state(denoiser: torch.nn.Module) -> list[object]:
    """Return the attributes in which a denoiser from outside diffusers may count calls or cache results."""
    if _is_from_diffusers(denoiser):
        return []
    public = (value for name, value in vars(denoiser).items() if not name.startswith("_"))
    return [value for value in public if isinstance(value, int | float | list | dict | torch.Tensor)]


def _has_diffusers_cache(denoiser: torch.nn.Module) -> bool:
    """Functions such as `apply_first_block_cache` leave no trace but their hooks."""
    registries = filter(None, (vars(layer).get("_diffusers_hook") for layer in denoiser.modules()))
    return any(hook._is_stateful for registry in registries for hook in registry.hooks.values())


def _is_from_diffusers(denoiser: torch.nn.Module) -> bool:
    return type(denoiser).__module__.startswith("diffusers.")


def _is_stock(call: DenoiserCall) -> bool:
    is_altered = call.attributes or call.torch_state.swaps_processors or call.attention
    return _is_from_diffusers(call.denoiser) and not is_altered
