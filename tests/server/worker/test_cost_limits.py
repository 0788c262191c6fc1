"""Admission by a request's memory and its longest call. Bounds come from estimates, so no test assumes a speed."""

import io
import math
import re
import threading
from dataclasses import replace

import pytest

from impasto import Engine
from impasto.engine import memory_budget
from impasto.engine.open_model import open_model
from impasto.errors import RequestError
from impasto.models.cost import estimator
from impasto.models.cost.dimensions import Dimensions
from impasto.models.cost.work import Work
from impasto.server.errors import TooLargeError
from impasto.server.options import Limits, ServeOptions
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.cost_limits import CostLimits
from impasto.server.worker.diffusion.inputs import ServingInputs

import tiny
from helpers import PROMPT
from serving import Server, finished, refusal

SHORT = dict(prompt="a red fox", num_inference_steps=2)
SMALL = dict(width=32, height=32)


def start(path, device="cpu", **options):
    return Engine(open_model({"model_path": path, "device": device, **options}), estimates_costs=True)


def cost_of(engine, **values):
    call = engine.processor.admit(SHORT | values)
    return engine.costs.estimator.cost(engine.costs.estimator.dimensions_of(call), call)


def check(engine, max_seconds=None, **values):
    CostLimits(engine.processor, engine.costs, max_seconds).check(engine.processor.admit(SHORT | values))


def refused(engine, max_seconds=None, **values):
    with pytest.raises(TooLargeError) as caught:
        check(engine, max_seconds, **values)
    return caught.value


def size_in(message):
    width, height = map(int, re.search(r"fits is (?:an input of )?(\d+)x(\d+)", str(message)).groups())
    return dict(width=width, height=height)


@pytest.fixture
def host_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr(memory_budget, "allocatable_bytes", lambda: int(size))


@pytest.mark.parametrize(("family", "length"), [("demo", {}), ("sd", {}), ("wan21", {"num_frames": 5})])
def test_the_refusal_names_the_largest_size_of_that_shape_and_it_runs(folder, family, length):
    with start(folder(family)) as engine:
        bound = 1.01 * cost_of(engine, width=128, height=64, **length).seconds
        error = refused(engine, bound, width=1024, height=512, **length)
        assert (error.field, size_in(error)) == ("width", dict(width=128, height=64))
        check(engine, bound, **size_in(error), **length)
        assert engine.generate(**SHORT, **size_in(error), **length).request.width == 128


def test_a_video_may_be_shortened_instead(folder):
    with start(folder("wan21")) as engine:
        bound = 1.01 * cost_of(engine, width=64, height=64, num_frames=9).seconds
        assert str(refused(engine, bound, width=64, height=64, num_frames=33)).endswith("or else 9 frames")


def test_a_sound_is_offered_a_shorter_length(folder):
    with start(folder("stableaudio")) as engine:
        error = refused(engine, 1.01 * cost_of(engine, audio_length=2).seconds, audio_length=100)
        assert error.field == "audio_length" and str(error).endswith("fits is 2 seconds")


def test_a_size_counts_wherever_it_comes_from(folder):
    with start(folder("sd")) as engine:
        bound = 1.01 * cost_of(engine, width=128, height=128).seconds
        assert size_in(refused(engine, bound, diffusers_kwargs=dict(width=512, height=512)))["width"] == 128
        error = refused(engine, bound, image_path=tiny.GRADIENT.resize((512, 512)), strength=1.0)
        assert (error.field, size_in(error)["width"]) == ("image_path", 128)


def serving_inputs(engine, max_seconds):
    inputs = ServingInputs(engine.processor, {}, {}, Limits())
    inputs.cost_limits = CostLimits(engine.processor, engine.costs, max_seconds)
    return inputs


def test_a_stated_size_is_refused_before_the_files_are_decoded(folder):
    with start(folder("sd")) as engine:
        inputs = serving_inputs(engine, 1.01 * cost_of(engine, width=128, height=128).seconds)
        tiny.GRADIENT.save(file := io.BytesIO(), "png")
        values = SHORT | dict(quality="auto", lora=[], image_path=file.getvalue())
        inputs.precheck(JobSpec("image", values | dict(width=128, height=128)))
        with pytest.raises(TooLargeError, match="fits is 128x128"):
            inputs.precheck(JobSpec("image", values | dict(width=512, height=512)))


def test_a_stored_job_is_not_refused_by_a_later_estimate_of_time():
    with start("demo") as engine:
        inputs, values = serving_inputs(engine, 1e-9), SHORT | dict(quality="auto", lora=[])
        assert inputs.admit(JobSpec("image", values, is_admitted=True))
        with pytest.raises(TooLargeError):
            inputs.admit(JobSpec("image", values))


def test_reference_images_add_to_the_call(folder):
    with start(folder("flux2klein")) as engine:
        size, image = dict(width=256, height=256), tiny.GRADIENT.resize((256, 256))
        assert cost_of(engine, **size, image_path=[image] * 3).denoiser == 4 * cost_of(engine, **size).denoiser


def test_the_default_bound_admits_the_defaults_and_a_given_one_must_too():
    with start("demo", width=4096, height=2048, warmup_request=SMALL) as engine:
        limits = CostLimits(engine.processor, engine.costs, None)
        assert limits.max_seconds >= 8 * cost_of(engine).seconds
        with pytest.raises(RequestError, match="max_call_seconds: a call at the default size takes over"):
            CostLimits(engine.processor, engine.costs, cost_of(engine).seconds / 2)


def test_the_default_bound_stays_within_the_stall_timeout():
    def bound(engine, stall_timeout):
        return CostLimits(engine.processor, engine.costs, None, stall_timeout).max_seconds

    with start("demo", width=8192, height=8192, warmup_request=SMALL) as engine:
        seconds = cost_of(engine).seconds
        assert bound(engine, 8 * seconds) == math.ceil(2 * seconds)
        assert bound(engine, 2 * seconds) == math.ceil(seconds)
        assert bound(engine, seconds / 2) == seconds / 2
    with pytest.raises(RequestError, match="max_call_seconds: --stall-timeout ends a call after 1800 s"):
        ServeOptions.parse({"max_call_seconds": 2000})


def test_a_default_size_that_is_out_of_reach_does_not_set_the_bound(folder, monkeypatch):
    with start(folder("wan21"), warmup_request=SMALL | {"num_frames": 1}) as engine:
        monkeypatch.setattr(estimator, "measure_speed", lambda *_: Work(1e6, 1e6, 1e6))
        costs = replace(engine.costs, estimator=estimator.Estimator(engine._model))
        stall_timeout = costs.estimator.cost(Dimensions(832, 480, 81)).seconds
        assert CostLimits(engine.processor, costs, None, stall_timeout).max_seconds < stall_timeout / 10


@pytest.mark.parametrize(
    ("side", "slowdowns", "factor"),
    [
        (2048, [[50, 3]], 3),  # the first step is cold
        (2048, [[3]], 1),  # and so may an only one be
        (2048, [[3, 3], [2, 2], [3, 3]], 2),
        (2048, [[50, 50]], 4),
        (16, [[3, 3]] * 3, 1),  # overhead
        (16, [[0.5, 0.5]], 0.5),
    ],
)
def test_long_calls_correct_the_estimate_and_short_ones_only_lower_it(monkeypatch, side, slowdowns, factor):
    monkeypatch.setattr(estimator, "measure_speed", lambda *_: Work(1e11, 1e11, math.inf))
    with start("demo") as engine:
        result = engine.generate(**SHORT)
        learner = estimator.Estimator(engine._model)
        call = engine.processor.admit(SHORT | dict(width=side, height=side))
        dimensions, large = learner.dimensions_of(call), Dimensions(4096, 4096)
        before, milliseconds = learner.cost(large).seconds, 1000 * learner._seconds(dimensions, call)["denoise"]
        for steps in slowdowns:
            metrics = {"steps": [each * milliseconds for each in steps], "denoiser_calls_computed": len(steps)}
            learner.learn(call, replace(result, metrics=result.metrics | metrics))
        assert learner.cost(large).seconds == pytest.approx(factor * before)


def test_a_job_that_skips_the_decode_tells_nothing_of_its_time(folder):
    with start(folder("sd")) as engine:
        learner, values = engine.costs.estimator, dict(image_path=tiny.GRADIENT.resize((1024, 1024)), strength=1.0)
        result = engine.generate(**SHORT, **SMALL)
        call = engine.processor.admit(SHORT | values | {"diffusers_kwargs": {"output_type": "latent"}})
        before = learner._slowdowns["decode"].factor
        learner.learn(call, replace(result, metrics=result.metrics | {"stages": {"decode": 1e-6}}))
        assert learner._slowdowns["decode"].factor == before


def test_a_length_that_only_the_pipeline_knows_is_learned(folder):
    with start(folder("ltx2")) as engine:
        values = {name: value for name, value in tiny.call_of("ltx2", 2).items() if name != "num_frames"}
        call = engine.processor.admit({"prompt": values.pop("prompt"), "diffusers_kwargs": values})
        frames = len(engine.submit_call(call).result().frames[0])
        assert engine.costs.estimator.dimensions_of(call).frames == frames > 1


def test_a_size_that_only_the_pipeline_knows_is_learned(folder):
    with start(folder("hunyuanvideo15-i2v")) as engine:
        values = tiny.call_of("hunyuanvideo15-i2v", 2)
        call = engine.processor.admit({"prompt": values.pop("prompt"), "diffusers_kwargs": values})
        _, height, width, _ = engine.submit_call(call).result().frames[0].shape
        assert engine.costs.estimator.dimensions_of(call).area == width * height


def test_memory_is_refused_with_fewer_outputs_or_a_smaller_size(host_bytes):
    host_bytes(40e6)
    with start("demo") as engine:
        error = refused(engine, 1e6, width=1024, height=1024)
        assert "of host memory, and 36.0 MB is at hand" in str(error)
        assert engine.generate(**SHORT, **size_in(error)).images
        error = refused(engine, 1e6, **size_in(error), num_outputs_per_prompt=100)
        assert error.field == "num_outputs_per_prompt"
        host_bytes(1e6)  # a shortage refuses nothing that fitted before
        check(engine, 1e6, width=128, height=128)


@pytest.mark.parametrize(("room", "most"), [(1e9, 2), (1.0, 1)])
def test_jobs_that_do_not_fit_together_wait_their_turn(host_bytes, room, most):
    host_bytes(room)
    with start("demo") as engine:
        active, queued = [], threading.Event()

        def on_progress(_):
            queued.wait()
            active.append(engine.stats()["active"])

        job = engine.submit(**SHORT, num_outputs_per_prompt=2, listener=on_progress)
        queued.set()
        assert len(job.result().images) == 2 and max(active) == most


def test_a_job_waits_for_a_finished_result_to_be_let_go(host_bytes):
    host_bytes(1)
    with start("demo") as engine:
        result = engine.generate(**SHORT)
        job = engine.submit(**SHORT)
        assert not job.wait(0.5) and job.state == "queued"
        del result
        assert job.wait(memory_budget._MAX_WAIT / 2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
def test_a_gpu_refuses_only_what_would_not_fit_in_tiles(simulated_gpu):
    simulated_gpu.capacity = simulated_gpu.used + 2**24
    with start("demo", "cuda", warmup_request=SMALL) as engine:
        error = refused(engine, 1e6, width=2048, height=2048)
        assert "of device memory" in str(error)
        result = engine.generate(**SHORT | {"num_inference_steps": 1}, **size_in(error), true_cfg_scale=1.0)
        assert any("tiles" in warning for warning in result.warnings)


def test_a_server_refuses_an_image_that_would_block_it(tmp_path):
    with Server(tmp_path, "demo") as server:
        reply = server.http.post("/v1/images/generations", json={"prompt": PROMPT, "size": "4096x4096"})
        error = refusal(reply)
        assert (error["code"], error["param"]) == ("request_too_large", "size")
        assert 64 < size_in(error["message"])["width"] == size_in(error["message"])["height"] < 4096
        limits = server.http.get("/v1/models").json()["data"][0]["limits"]
        assert limits["max_call_seconds"] == 60 and limits["max_request_mb"] > 0
        assert server.client.images.generate(prompt=PROMPT, extra_body={"num_inference_steps": 2}).data


def test_a_server_refuses_a_huge_video_before_it_stores_it(tmp_path, folder):
    flags = "--warmup-request", '{"width": 32, "height": 32, "num_frames": 5}', "--max-call-seconds", 0.05
    with Server(tmp_path, folder("wan21"), *flags) as server:
        body = SHORT | {"size": "2048x2048", "num_frames": 509}
        error = refusal(server.http.post("/v1/videos", json=body))
        assert error["code"] == "request_too_large", error
        assert not server.http.get("/v1/videos").json()["data"]
        size, frames = re.search(r"fits is (\d+x\d+)(?: and (\d+) frames)?", error["message"]).groups()
        job = server.http.post("/v1/videos", json=body | {"size": size, "num_frames": int(frames or 509)}).json()
        job = finished(server, job["id"])
        assert job["status"] == "completed", job["error"]


def test_a_stored_video_survives_a_restart_with_a_lower_bound(tmp_path, folder):
    server = Server(tmp_path, folder("wan21"), "--warmup-request", '{"width": 32, "height": 32, "num_frames": 5}')
    with server:
        assert server.http.post("/sleep").is_success
        job = server.http.post("/v1/videos", json=SHORT | {"size": "32x32", "num_frames": 5}).json()
    with Server(tmp_path, *server.command[4:7], "--max-call-seconds", 1e-9) as server:
        assert finished(server, job["id"])["status"] == "completed"
