"""The proxy of a pipeline, as the pipeline's own code sees it."""

import diffusers
import torch

from impasto import Engine


def test_the_execution_device_is_searched_for_once(folder, monkeypatch):
    search, searches, seen = diffusers.DiffusionPipeline._execution_device.fget, [], set()
    counted = property(lambda pipeline: searches.append(None) or search(pipeline))
    monkeypatch.setattr(diffusers.DiffusionPipeline, "_execution_device", counted)

    def on_step(pipeline, step, timestep, tensors):
        seen.add((type(pipeline).__name__, isinstance(pipeline, diffusers.FluxPipeline), pipeline._execution_device))
        return tensors

    with Engine.from_pretrained(folder("flux"), device="cpu") as engine:
        searches.clear()
        for prompt in ("a fox", "a hen"):
            call = dict(height=32, width=32, num_inference_steps=2, diffusers_kwargs={"callback_on_step_end": on_step})
            engine.generate(prompt, **call)
    assert seen == {("FluxPipeline", True, torch.device("cpu"))}
    assert len(searches) == 1
