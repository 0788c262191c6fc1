"""An accelerator that holds a served job at a step, so that a test can rely on its being unfinished."""

import os
import time
from pathlib import Path

from impasto.accelerators import Accelerator, AcceleratorConfig

GATE_FLAGS = ("--accelerator-path", __file__)
GATED = {"accelerators": {"gate": {}}}


class GateConfig(AcceleratorConfig):
    repeats: bool = False  # compute the call over and over, which lets the engine do other work in between


class Gate(Accelerator):
    """Holds a run after the first call of step N, while the folder $MARKS has a file named "hold N"."""

    name = "gate"
    Config = GateConfig

    def denoise(self, call, proceed):
        output = proceed(call)
        while Path(os.environ["MARKS"], f"hold {call.step}").exists():
            time.sleep(0.01)
            if self.config.repeats:
                output = proceed(call)
        return output
