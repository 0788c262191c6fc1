"""The process in which `impasto check` runs its trials, and its messages. Its argument is CHANNEL_FD.

It exits early if a trial has broken the device's context, so that the remaining trials get a new one.
"""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.check.features import FEATURES, TrialResult
from impasto.errors import ImpastoError
from impasto.runtime import child, ipc
from impasto.utils.libraries import captured_logs, configure_libraries, disable_progress_bars, fast_imports

if TYPE_CHECKING:
    import torch


class CheckInit(ipc.Message):
    """The command's only message: the features to try, and a folder for their files."""

    device: str
    folder: bytes  # a path need not be UTF-8
    features: list[str]


class MachineMsg(ipc.Message):
    """The worker's first message, which describes the machine."""

    lines: list[str]


class TrialResultMsg(ipc.Message):
    """The outcome of the next feature."""

    outcome: TrialResult


FromChecker = MachineMsg | TrialResultMsg | child.Fatal


def main() -> None:
    (sock,) = child.attach()
    init = child.read_or_exit(sock, CheckInit)
    channel: ipc.Channel[CheckInit, FromChecker] = ipc.Channel(sock, CheckInit)
    child.exit_after("parent", lambda: channel.dispatch(lambda _: None))
    configure_libraries()
    with fast_imports():
        from impasto.check.machine import describe
        from impasto.check.trials import Trials
        from impasto.models.devices import choose_device

        disable_progress_bars()
    try:
        device = choose_device(init.device)
    except ImpastoError as error:
        channel.send(child.Fatal(child.Failure(child.encodable(error))))
        return
    trials = Trials(device, Path(os.fsdecode(init.folder)))
    channel.send(MachineMsg(describe(device, f"{trials.precision} unless a feature names a precision")))
    with captured_logs(), warnings.catch_warnings(action="ignore"):
        for name in init.features:
            outcome = trials.run(FEATURES[name])
            channel.send(TrialResultMsg(replace(outcome, note=child.encodable(outcome.note))))
            if not _works(device):
                return


def _works(device: "torch.device") -> bool:
    import torch

    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


if __name__ == "__main__":
    main()
