"""The engines of a tuning. A technique such as int8 is a load option, so measuring it takes another engine."""

from collections.abc import Mapping

import psutil

from impasto.accelerators.forecast.load_options import missing_options
from impasto.accelerators.forecast.plan import Plan
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.models.devices import choose_device
from impasto.models.in_memory.checkpoint import PipelineCheckpoint
from impasto.tune.samples import Rows


class Engines:
    """Gives the engine for any load options, and keeps only one on the device.

    The caller's `resident` engine sleeps while another runs. Any other is closed.
    """

    def __init__(self, processor: RequestProcessor, rows: Rows, resident: Engine | None = None) -> None:
        self.processor = processor
        self._rows, self._resident = rows, resident
        self._unloaded = None if resident else processor
        self._current, self._options = resident, dict[str, object]()
        self._sleeping: Engine | None = None
        self._is_on_cpu = choose_device(processor.checkpoint.options.device).type == "cpu"

    def get(self, plan: Plan | None = None) -> Engine:
        """Return an engine that has the plan's load options besides the user's."""
        options = missing_options(plan, self.processor.load_options) if plan else {}
        if self._current and options == self._options:
            return self._current
        if self._resident and not options:
            self.close()
            return self._resident
        processor = self._open(options)  # first, as it refuses what the model cannot take
        self._release()
        if self._resident:
            self._make_room(self._resident)
        self._current, self._options = Engine(processor), options
        return self._current

    def close(self) -> None:
        """Leave only the resident engine, as it was."""
        self._release()
        self._current, self._options = self._resident, {}
        if self._sleeping:
            self._sleeping.wake_up()
            self._sleeping = None

    def _open(self, options: Mapping[str, object]) -> RequestProcessor:
        if self._unloaded and not options:
            processor, self._unloaded = self._unloaded, None
            return processor
        checkpoint = self.processor.checkpoint
        given = checkpoint.given_options if isinstance(checkpoint, PipelineCheckpoint) else self.processor.load_options
        processor = open_model(given | self.processor.sampling | dict(options), pipeline=checkpoint.pipeline)
        # The rows were resolved for this class, and each opening of a modular pipeline makes another.
        processor.checkpoint.pipeline_class = checkpoint.pipeline_class
        for row in self._rows.all:
            processor.loras.admit(row.request)
        processor.choose_offload(self._rows.largest)
        return processor

    def _release(self) -> None:
        if self._current and self._current is not self._resident:
            self._current.close()
        self._current = None

    def _make_room(self, resident: Engine) -> None:
        checkpoint = self.processor.checkpoint
        if checkpoint.options.ranks > 1:
            raise RequestError("a process can hold only one engine with several ranks; `impasto tune` needs no second")
        if isinstance(checkpoint, PipelineCheckpoint) and (self._is_on_cpu or checkpoint.holds_device_memory):
            return  # both engines share the pipeline's weights, except for those that the second one quantizes
        copies = 1 if self._is_on_cpu else 2  # the one that is loaded, and the one that sleeps
        if copies * sum(map(checkpoint.stored_bytes, checkpoint.components)) > psutil.virtual_memory().available:
            raise RequestError("host memory has no room for a second copy of the model; `impasto tune` needs none")
        if not self._is_on_cpu:
            self._sleeping = resident
            resident.sleep()
