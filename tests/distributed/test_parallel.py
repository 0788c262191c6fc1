"""One request on several ranks, each a real process, against stock diffusers on one."""

import enum
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from impasto import Engine, GenerationError, ImpastoError, Request, RequestError
from impasto.distributed import worker_group
from impasto.distributed.diffusers_patches import _attend
from impasto.distributed.message import NotDataError, RankMessage, open_message
from impasto.engine.open_model import open_model

import tiny
from helpers import (
    GENERATE,
    PROMPT,
    QUICK,
    STANDARD_CALL,
    Gate,
    arrays,
    blocked,
    close,
    psnr,
    stock,
    stock_pipeline,
    together,
    watching,
)
from loading import counting_build, own_pipeline, write_lora
from serving import has_ended, wait_for
from tuning import quick_plan

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

STEPS = 10
ODD = dict(prompt=PROMPT, height=56, width=40, num_inference_steps=STEPS)  # 35 tokens, which no two ranks share evenly
HALVES = [(2 * STEPS, 2 * STEPS * tokens) for tokens in (18, 17)]
CACHE = dict(cache_backend="cache_dit", cache_config=dict(residual_diff_threshold=0.25, max_warmup_steps=2))
TRUNCATION = dict(accelerators={"cfg_truncation": {"after": 0.6}})


def ranked(path, **options):
    return Engine.from_pretrained(path, device="cpu", **options)


def alike(ours, theirs):
    peaks = (255 if b.dtype == "uint8" else abs(b).max() for b in theirs)
    return [a.shape for a in ours] == [b.shape for b in theirs] and min(map(psnr, ours, theirs, peaks)) >= 50


def shares(result):
    return [(rank["denoiser_calls"], rank["tokens"]) for rank in result.metrics["ranks"]]


def followers(engine):
    return [psutil.Process(child.pid) for child in engine._executor._workers._children.values()]


def check_accelerators(many, one, call):
    """They skip what one rank skips."""
    for accelerator in (dict(speedup=2, num_inference_steps=16), CACHE, CACHE | TRUNCATION):
        ours, theirs = (engine.generate(seed=1, **call | accelerator) for engine in (many, one))
        assert alike(arrays(ours), arrays(theirs)), accelerator
        assert ours.metrics["blocks_computed"] == theirs.metrics["blocks_computed"] < ours.metrics["blocks_total"]
        assert ours.metrics["steps_skipped"] == theirs.metrics["steps_skipped"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(enable_cfg_parallel=True), [(STEPS, 35 * STEPS)] * 2),
        (dict(ulysses_degree=2), HALVES),
        pytest.param(dict(ulysses_degree=2, enable_torch_compile=True), HALVES, marks=pytest.mark.slow),
        (dict(ulysses_degree=2, ring_degree=2), [(2 * STEPS, 2 * STEPS * tokens) for tokens in (9, 9, 9, 8)]),
    ],
    ids=["guidance", "ulysses", "compiled ulysses", "ring of ulysses"],
)
def test_the_demo_draws_stocks_image_and_skips_as_on_one_rank(options, expected, folder, demo, monkeypatch):
    graphs = {"built": 0, "run": 0}
    torch.compiler.reset()
    monkeypatch.setattr("impasto.compilation.compiler.build", counting_build(graphs))
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # for the other ranks, which would build real kernels
    with ranked("demo", **options) as engine:
        result = engine.generate(seed=1, **ODD)
        assert alike(arrays(result), stock(stock_pipeline(folder("demo")), 1, **STANDARD_CALL | ODD))
        assert shares(result) == expected
        assert not result.warnings
        assert bool(graphs["run"]) == ("enable_torch_compile" in options)
        check_accelerators(engine, demo, ODD)
        others = followers(engine)
    assert not any(process.is_running() for process in others)


@pytest.mark.parametrize(
    ("family", "options", "share_of_tokens"),
    [
        ("sd3", dict(num_gpus=2), 1 / 2),  # guidance in the rows of one call
        ("wan22", dict(num_gpus=4), 1 / 4),  # guidance and Ulysses, and two transformers
        ("ltx23-i2v", dict(ring_degree=2), 1 / 2),
    ],
)
def test_a_family_gives_stocks_output(family, options, share_of_tokens, folder, engine):
    call = tiny.CALLS[family] | dict(num_inference_steps=STEPS)
    with ranked(folder(family), **options) as many:
        result = many.generate(seed=1, diffusers_kwargs=call)
        assert alike(arrays(result), stock(stock_pipeline(folder(family)), 1, **call))
        ((_, tokens),) = shares(engine(family).generate(seed=1, diffusers_kwargs=call))
        assert {own for _, own in shares(result)} == {tokens * share_of_tokens}
        extras = {key: value for key, value in call.items() if key != "num_inference_steps"}
        check_accelerators(many, engine(family), dict(num_inference_steps=STEPS, diffusers_kwargs=extras))


def test_tensor_parallel_ranks_hold_a_slice_each(folder, engine, tmp_path):
    call = tiny.CALLS["flux"] | dict(num_inference_steps=STEPS)
    with ranked(folder("flux"), tp_size=2) as many:
        assert alike(arrays(many.generate(seed=1, **call)), stock(stock_pipeline(folder("flux")), 1, **call))
        weight = many._model.denoisers[0].transformer_blocks[0].attn.to_q.weight
        assert 2 * weight.to_local().numel() == weight.numel()
        check_accelerators(many, engine("flux"), call)
        with pytest.raises(RequestError, match=r"lora_path: .* tp_size"):
            many.submit(lora_path=write_lora(tmp_path / "x.safetensors", own_pipeline(folder("flux")), 1), **call)
        with pytest.raises(ImpastoError, match="cannot sleep"):
            many.sleep()
        assert many.generate(**call).images


class TestCFGParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls):
        with ranked("demo", enable_cfg_parallel=True) as engine:
            yield engine

    @pytest.mark.parametrize("accelerator", [{}, CACHE], ids=["plain", "block cache"])
    def test_the_branches_run_at_once_from_the_second_step(self, pair, accelerator):
        before = pair.stats()["batch_sizes"].get(1, 0)
        pair.generate(seed=1, **ODD, **accelerator)
        assert pair.stats()["batch_sizes"][1] - before == STEPS + 1

    def test_a_dropped_branch_is_not_computed(self, pair):
        assert [calls for calls, _ in shares(pair.generate(seed=1, **ODD, **TRUNCATION))] == [STEPS, 6]

    def test_a_wrong_guess_is_not_used(self, pair, demo):
        def swap(pipe, step, timestep, values):
            return {"prompt_embeds": values["prompt_embeds"].flip(1)} if step == 4 else {}

        changes = dict(callback_on_step_end=swap, callback_on_step_end_tensor_inputs=["prompt_embeds"])
        call = dict(ODD, seed=1, negative_prompt=PROMPT, diffusers_kwargs=changes, **CACHE)
        ours, theirs = pair.generate(**call), demo.generate(**call)
        assert sum(calls for calls, _ in shares(ours)) > 2 * STEPS  # one was computed in vain
        assert alike(arrays(ours), arrays(theirs))
        assert ours.metrics["blocks_computed"] == theirs.metrics["blocks_computed"]

    def test_jobs_at_once_keep_their_own_caches_and_loras(self, pair, demo, folder, tmp_path):
        lora = write_lora(tmp_path / "x.safetensors", own_pipeline(folder("demo")), 1)
        requests = [dict(ODD, seed=2, **CACHE), dict(ODD, seed=3, lora_path=lora, **CACHE), dict(ODD, seed=4)]
        *jobs, cancelled = together(pair, [*requests, dict(ODD, num_inference_steps=500, **CACHE)])
        results = [job.result() for job in jobs]
        assert cancelled.cancel()
        assert all(calls for calls, _ in shares(results[1]))
        for request, result in zip(requests, results, strict=True):
            assert alike(arrays(result), arrays(demo.generate(**request)))

    def test_a_plan_is_tuned_on_the_ranks_and_serves_one(self, pair, demo):
        values = dict(prompt=[PROMPT, "a small blue cross on grass"], num_inference_steps=8, height=32, width=32)
        plan = quick_plan(pair, **values)
        call = dict(values, prompt=PROMPT, seed=1, cache_plan=plan)
        result = pair.generate(**call)
        assert [calls for calls, _ in shares(result)] == [4, 4]
        assert alike(arrays(result), arrays(demo.generate(**call)))

    def test_an_unguided_request_says_that_a_rank_idled(self, pair):
        result = pair.generate(**QUICK, true_cfg_scale=1)
        assert [calls for calls, _ in shares(result)] == [3, 0]
        assert "1 of 2 ranks worked" in result.warnings[0]

    def test_calls_that_cannot_be_sent_stay_on_rank_0_and_the_later_ones_are_shared(self, pair):
        def make_plain(pipe, step, timestep, values):
            if step == 1:
                pipe.joint_attention_kwargs["mode"] = 1
            return {}

        extra = {"mode": enum.IntEnum("Mode", ["fast"]).fast}
        changes = dict(joint_attention_kwargs=extra, callback_on_step_end=make_plain)
        result = pair.generate(**ODD, seed=1, diffusers_kwargs=changes, **CACHE)
        assert "passes the denoiser a Mode, so rank 0 made those calls alone" in result.warnings[0]
        first, second = (calls for calls, _ in shares(result))
        assert first == STEPS + 2 and second >= STEPS - 2  # a guess may have been in vain

    def test_it_releases_memory_sleeps_and_wakes(self, pair, demo):
        pair.release_memory()
        pair.sleep()
        pair.wake_up()
        assert alike(arrays(pair.generate(**QUICK)), arrays(demo.generate(**QUICK)))

    def test_a_process_has_one_group(self, pair):
        with pytest.raises(ImpastoError, match="process group already"):
            ranked("demo", num_gpus=2)
        assert pair.generate(**QUICK).images

    def test_a_killed_rank_fails_every_job_and_the_engine(self, pair):
        heard = []
        pair.on_lost_rank(lambda error: heard.append([job.done() for job in jobs]))
        (follower,) = followers(pair)
        with watching(pair, lambda count: count == 3 and follower.send_signal(signal.SIGKILL)):
            with blocked(pair):  # until the callback can read `jobs`
                jobs = [pair.submit(**ODD, seed=seed) for seed in range(4)]
            for job in jobs:
                with pytest.raises(GenerationError, match=r"rank 1 died \(Killed\)"):
                    job.result(60)
        pair.on_lost_rank(lambda error: heard.append("late"))
        assert heard == [[False] * 4, "late"]
        with pytest.raises(GenerationError, match="load the model again"):
            pair.submit(**QUICK)


class TestRing:
    CALL = tiny.CALLS["qwenimage"] | dict(height=112, width=80)  # 35 tokens

    @pytest.fixture(scope="class")
    @classmethod
    def ring(cls, folder):
        with ranked(folder("qwenimage"), ring_degree=2, dit_layerwise_offload=True) as engine:
            yield engine

    def test_masked_text_is_not_attended_to(self, ring, folder):
        pipe, mask = stock_pipeline(folder("qwenimage")), (torch.arange(99) < 3)[None]
        text = torch.randn(1, 99, 32, generator=torch.Generator().manual_seed(0)) + 9 * ~mask[..., None]
        call = self.CALL | dict(prompt=None, prompt_embeds=text, prompt_embeds_mask=mask)
        expected = stock(pipe, 1, **call)
        assert close(arrays(ring.generate(seed=1, diffusers_kwargs=call)), expected)
        assert not close(stock(pipe, 1, **call | dict(prompt_embeds_mask=torch.ones(1, 99))), expected)

    def test_a_cancel_leaves_no_rank_in_a_collective(self, ring):
        expected, gate = arrays(ring.generate(seed=1, diffusers_kwargs=self.CALL)), Gate(2)
        with watching(ring, gate):
            job = ring.submit(seed=1, diffusers_kwargs=self.CALL)
            assert gate.reached.wait(60)
            job.cancel()
            gate.opened.set()
        assert close(arrays(ring.generate(seed=1, diffusers_kwargs=self.CALL)), expected)

    def test_a_class_of_the_callers_fails_only_its_job(self, ring):
        values = self.CALL | dict(attention_kwargs={"mode": enum.StrEnum("Mode", ["fast"]).fast})
        with pytest.raises(RequestError, match="passes the denoiser a Mode, which is not supported on several ranks"):
            ring.generate(diffusers_kwargs=values)
        assert ring.generate(**self.CALL).images

    def test_an_error_in_every_rank_fails_one_job_and_an_error_in_one_stops_all(self, ring, monkeypatch):
        with pytest.raises(GenerationError, match="Cannot shard"):
            ring.generate(**self.CALL | dict(height=16, width=16))  # one token
        assert ring.generate(**self.CALL).images
        monkeypatch.setattr(worker_group, "_GRACE", 3)  # only now, as a slow rank must have time to raise too
        with watching(ring, lambda count: 1 / 0), pytest.raises(GenerationError, match="left the others waiting"):
            ring.submit(**self.CALL).result(60)


def test_a_sequence_that_the_plan_divides_wrongly_is_refused(monkeypatch):
    with ranked("demo", ulysses_degree=2) as engine:
        # A layer that mixes tokens outside attention, which no plan would know of.
        embedder = engine._model.denoisers[0].x_embedder
        embedder.register_forward_hook(lambda module, args, output: output.roll(1, 1))
        with pytest.raises(RequestError, match="sequence parallelism changes the output"):
            engine.generate(**QUICK)
        os.kill(followers(engine)[0].pid, signal.SIGINT)  # which is for rank 0 to act on
        with pytest.raises(RequestError, match="sequence parallelism changes"):
            engine.generate(**QUICK, height=40, width=40)


def test_the_command_dumps_each_ranks_share(cli, demo):
    flags = ["--prompt", PROMPT, "--seed", 1, "--output-file-path", "a.png", "--perf-dump-path", "dump.json"]
    run = cli(*GENERATE, *flags, "--num-gpus", 2)
    assert run.status == 0 and "were not batched" not in run.err
    ranks = json.loads(Path("dump.json").read_text())["ranks"]
    assert ranks == [{"rank": rank, "denoiser_calls": 4, "tokens": 4 * 32} for rank in (0, 1)]
    alone = demo.generate(PROMPT, seed=1, num_inference_steps=2)
    assert psnr(Image.open("a.png"), alone.images[0]) >= 50
    assert alone.metrics["ranks"] == [{"rank": 0, "denoiser_calls": 4, "tokens": 4 * 64}]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_command_listens_only_on_loopback_and_leaves_nothing_when_it_is_stopped(number, status, tmp_path):
    words = "-m impasto tune demo --device cpu --num-gpus 2 --prompt a b c d --num-inference-steps 16 --speedup 2"
    settings = dict(cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, *words.split()], **settings) as command:
        try:
            assert any("A full run takes" in line for line in command.stderr)
            ranks = [leader := psutil.Process(command.pid), *leader.children()]
            hosts = {each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"}
            assert (len(ranks), hosts, len(list(tmp_path.glob("impasto-*")))) == (2, {"127.0.0.1"}, 1)
        finally:
            command.send_signal(number)
        assert "Traceback" not in command.stderr.read()
    assert command.returncode == status
    wait_for(lambda: all(map(has_ended, ranks)))
    assert not list(tmp_path.glob("*impasto*"))


@pytest.mark.parametrize(
    ("family", "options", "split"),
    [
        ("flux", dict(num_gpus=2), "--ulysses-degree 2"),
        ("flux", dict(num_gpus=3), "--ring-degree 3"),
        ("flux", dict(num_gpus=4, tp_size=2), "--ring-degree 2 --tp-size 2"),
        ("flux", dict(num_gpus=2, performance_mode="speed"), "--enable-cfg-parallel"),
        ("wan21", dict(num_gpus=2), "--enable-cfg-parallel"),
        ("wan21", dict(sp_size=2), "--ulysses-degree 2"),
        ("wan21", dict(num_gpus=2, enable_cfg_parallel=False), "--ulysses-degree 2"),
        ("wan21", dict(num_gpus=8), "--enable-cfg-parallel --ulysses-degree 2 --ring-degree 2"),
        ("wan21", dict(cache_dit_config={"parallelism_config": {"ring_size": 2}}), "--ring-degree 2"),
        ("sd", dict(num_gpus=2), "--enable-cfg-parallel"),
    ],
)
def test_the_split_suits_the_model(family, options, split, folder):
    assert str(open_model(dict(model_path=folder(family), device="cpu", **options)).dims) == split


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd3", dict(ulysses_degree=2), "ulysses_degree: .* no context-parallel plan.* one of: --enable-cfg-parallel$"),
        ("sd3", dict(num_gpus=4), "num_gpus: .* one of: --enable-cfg-parallel$"),
        ("wan21", dict(tp_size=2), "tp_size: .* no tensor-parallel plan.*--ulysses-degree 2, --ring-degree 2$"),
        ("flux", dict(ulysses_degree=4), "4 ranks cannot share 2 attention heads.*--ring-degree 4"),
        ("demo", dict(tp_size=2), "2 ranks cannot share 3 attention heads evenly"),
        ("flux", dict(tp_size=2, dit_layerwise_offload=True), "rule out dit_layerwise_offload"),
        ("flux", dict(ring_degree=2, attention_backend="flex"), "flex cannot divide"),
        ("ddpm", dict(enable_cfg_parallel=True), "has no guidance; this model runs on one rank"),
        ("flux", dict(num_gpus=3, enable_cfg_parallel=True), "need a multiple of 2"),
        ("flux", dict(num_gpus=4, ulysses_degree=2, ring_degree=1, tp_size=1, enable_cfg_parallel=False), "no split"),
    ],
)
def test_an_impossible_split_is_refused_with_those_that_work(family, options, message, folder, no_weights):
    with pytest.raises(RequestError, match=message):
        ranked(folder(family), **options)


def test_only_data_passes_between_ranks():
    data = [np.float32(2), torch.bfloat16, torch.Size([2]), Path("a"), {"b": (None, 1.5)}, Request(seed=1)]
    *arrived, array = open_message(RankMessage([*data, np.eye(2)]).header, 0, "cpu")
    assert arrived == data and (array == np.eye(2)).all()
    for code in (os.getpid, subprocess.Popen):
        with pytest.raises(NotDataError):
            RankMessage(code)
        with pytest.raises(NotDataError):
            open_message(pickle.dumps(([], pickle.dumps(code))), 0, "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")
def test_ranks_do_not_fall_to_the_cpu_unasked():
    with pytest.raises(RequestError, match="torch finds none; use one rank, or --device cpu"):
        Engine.from_pretrained("demo", num_gpus=2)


@pytest.mark.gpu
@pytest.mark.real_gpu("it calls CUDA's attention kernels by name")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rings_kernel_gives_the_sums_of_its_softmax(device, dtype):
    query, key, value = (torch.randn(1, length, 2, 64, device=device, dtype=dtype) for length in (35, 18, 18))
    output, sums = _attend(None, None, query, key, value, None, 0.0, False, None, False, True)
    scores = torch.einsum("bqhd,bkhd->bqhk", query.float(), key.float()) / 8
    assert torch.allclose(sums, scores.logsumexp(-1), atol=0.02)
    assert torch.allclose(output.float(), torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), value.float()), atol=0.05)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("split", ["ulysses_degree", "ring_degree", "tp_size", "num_gpus"])
def test_two_gpus_give_one_gpus_output(split, folder):
    family = "sd3" if split == "num_gpus" else "flux"
    outputs = []
    for options in ({}, {split: 2}):
        with Engine.from_pretrained(folder(family), device="cuda", dit_precision="fp32", **options) as engine:
            outputs.append(arrays(engine.generate(seed=1, **tiny.CALLS[family])))
    assert alike(*outputs)
