"""The process in which `impasto check` runs its trials. Its arguments are a device, a folder and features.

It writes lines of JSON: the machine or an error, and then each feature's `Outcome`. It ends early if a trial has
broken the device's context, so that the others get a new one.
"""

import dataclasses
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from impasto.check.features import FEATURES
from impasto.errors import ImpastoError
from impasto.utils.library_logs import held_logs, hush_imports, hush_progress_bars


def main(device_name: str, folder: str, *names: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print

    def reply(**values: Any) -> None:
        print(json.dumps(values), file=replies, flush=True)

    hush_imports()
    from impasto.check.machine import describe
    from impasto.check.trials import Trials
    from impasto.models.devices import choose_device

    hush_progress_bars()
    try:
        device = choose_device(device_name)
    except ImpastoError as error:
        reply(error=str(error))
        return
    trials = Trials(device, Path(folder))
    reply(machine=describe(device, trials.precision))
    with held_logs(), warnings.catch_warnings(action="ignore"):
        for name in names:
            outcome = trials.run(FEATURES[name])
            reply(**dataclasses.asdict(outcome))
            if not _works(device):
                return


def _works(device: Any) -> bool:
    import torch

    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
