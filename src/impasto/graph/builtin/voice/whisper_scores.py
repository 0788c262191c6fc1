"""Whisper's confidence in a transcript, measured while it decodes."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class _Window:
    seek: int  # its first frame
    no_speech_prob: float | None = None
    # The sum and the count of the log probabilities in each sequence that was tried, by its hash.
    totals: dict[int, tuple[float, int]] = field(default_factory=dict)


class WindowScores:
    """Records the figures of each window of 30 seconds in one `generate` call, as OpenAI's Whisper defines them.

    `generate` can return its scores too, but it would hold the whole vocabulary's for every token of a recording.
    """

    def __init__(self, config: Any) -> None:
        self._start_token = config.decoder_start_token_id
        self._no_speech_token = config.no_timestamps_token_id - 1
        self._windows: list[_Window] = []
        self._logprobs: dict[int, torch.Tensor] = {}  # of the next token, by the hash of each beam

    def on_window(self, progress: torch.Tensor) -> None:
        """The `monitor_progress` callback."""
        self._windows.append(_Window(int(progress[0, 0])))

    def on_forward(self, _: object, __: object, inputs: dict[str, Any], output: Any) -> None:
        """A forward hook. The model predicts the token for no speech right after the start of the transcript."""
        if (window := self._windows[-1]).no_speech_prob is None:
            start = inputs["decoder_input_ids"][0].tolist().index(self._start_token)
            window.no_speech_prob = float(output.logits[0, start].float().softmax(-1)[self._no_speech_token])

    def on_scores(self, beams: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor. It follows those that suppress tokens, and precedes the temperature."""
        self._logprobs = dict(zip(map(_hash, beams), scores.float().log_softmax(-1), strict=True))
        return scores

    def on_token(self, candidates: torch.Tensor, *_: object, **__: object) -> bool:
        """A stopping criterion, which never stops. Each candidate is one of the beams with one more token."""
        totals = self._windows[-1].totals
        for tokens in candidates:
            beam = _hash(tokens[:-1])
            total, count = totals.get(beam, (0.0, 0))
            totals[_hash(tokens)] = total + float(self._logprobs[beam][tokens[-1]]), count + 1
        return False

    def of(self, result: Any, frame: int) -> dict[str, Any]:
        """Return the figures of a segment that starts at `frame`. `result` is what `generate` chose for its window."""
        chosen = _hash(result["sequences"] if isinstance(result, dict) else result)
        window = next(each for each in reversed(self._windows) if each.seek <= frame and chosen in each.totals)
        total, count = window.totals[chosen]
        return {"seek": window.seek, "avg_logprob": total / count, "no_speech_prob": window.no_speech_prob}


def _hash(tokens: torch.Tensor) -> int:
    return hash(tuple(tokens.tolist()))
