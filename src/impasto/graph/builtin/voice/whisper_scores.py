"""Whisper's confidence in a transcript, measured while it decodes."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch


@dataclass
class _Window:
    seek: int  # its first frame
    no_speech_prob: float | None = None
    logprobs: list[float] = field(default_factory=list)  # of each token that was chosen, the final one included


class WindowScores:
    """Records the figures of each window of 30 seconds in one `generate` call, as OpenAI's Whisper defines them.

    `generate` can return its scores too, but it would hold the whole vocabulary's for every token of a recording.
    """

    def __init__(self, config: Any) -> None:
        self._start_token = config.decoder_start_token_id
        self._no_speech_token = config.no_timestamps_token_id - 1
        self._windows: list[_Window] = []
        self._logprobs = torch.empty(0)

    def on_window(self, progress: torch.Tensor) -> None:
        """The `monitor_progress` callback."""
        self._windows.append(_Window(int(progress[0, 0])))

    def on_forward(self, _: object, __: object, inputs: dict[str, Any], output: Any) -> None:
        """A forward hook. The model predicts the token for no speech right after the start of the transcript."""
        if (window := self._windows[-1]).no_speech_prob is None:
            start = inputs["decoder_input_ids"][0].tolist().index(self._start_token)
            window.no_speech_prob = float(output.logits[0, start].float().softmax(-1)[self._no_speech_token])

    def on_scores(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor. It follows those that suppress tokens, and precedes the temperature."""
        self._logprobs = scores[0].float().log_softmax(-1)
        return scores

    def on_token(self, tokens: torch.Tensor, *_: object, **__: object) -> bool:
        """A stopping criterion, which never stops."""
        self._windows[-1].logprobs.append(float(self._logprobs[tokens[0, -1]]))
        return False

    def at(self, frame: int) -> dict[str, Any]:
        """Return the figures of the window in which a segment that starts at `frame` was decoded."""
        window = next(window for window in reversed(self._windows) if window.seek <= frame)
        return {"seek": window.seek, "avg_logprob": fmean(window.logprobs), "no_speech_prob": window.no_speech_prob}
