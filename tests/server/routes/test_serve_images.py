"""The image routes, through OpenAI's SDK, against stock diffusers."""

import io
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import pytest
from PIL import Image

import tiny
from helpers import PROMPT, STANDARD_CALL, blocks, psnr, same, stock, stock_pipeline
from loading import own_pipeline
from serving import data_url, hanging_up, image_of, png, refusal, wait_for

ROUTE = "/v1/images/generations"
QUICK = dict(seed=1, num_inference_steps=3)


@pytest.fixture
def expected(folder):
    def run(seed=1, pipeline=diffusers.DiffusionPipeline, **call):
        call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3) | call
        return stock(stock_pipeline(folder("demo"), pipeline), seed, **call)[0]

    return run


def generate(server, extra=None, **fields):
    return server.client.images.generate(**{"prompt": PROMPT} | fields, extra_body=QUICK | (extra or {}))


def first(reply):
    return np.asarray(image_of(reply.data[0]))


def test_an_image_matches_stock(demo_server, expected):
    reply = generate(demo_server, model="demo", size="48x32")
    assert same([first(reply)], [expected(width=48, height=32)])
    assert (reply.size, reply.data[0].seed, reply.denoiser_calls_total, reply.warnings) == ("48x32", 1, 6, [])
    assert reply.inference_time_s > 0 and reply.peak_memory_mb > 0


def test_each_output_reports_the_seed_that_makes_it_again(demo_server, expected):
    reply = generate(demo_server, {"seed": None}, n=3, response_format="url")
    assert len({entry.seed for entry in reply.data}) == 3
    for entry in reply.data:
        assert entry.b64_json is None
        assert psnr(Image.open(io.BytesIO(demo_server.http.get(entry.url).content)), expected(entry.seed)) > 50


def test_an_adjusted_size_is_stated(demo_server):
    reply = generate(demo_server, size="50x32")
    assert reply.size == "48x32" and reply.warnings[0].startswith("width: 50 was asked for")


def test_a_plain_request_leaves_the_disk_alone(demo_server):
    def files():
        return {path: path.stat().st_mtime_ns for path in demo_server.state_dir.rglob("*")}

    before = files()
    generate(demo_server)
    assert files() == before


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_formats_and_compression(format, demo_server, expected):
    fine, coarse = (
        image_of(generate(demo_server, output_format=format, output_compression=q).data[0]) for q in (100, 0)
    )
    assert fine.format.lower() == format
    assert psnr(fine, expected()) > max(30, psnr(coarse, expected()) + 5)


def test_a_stream_has_progress_previews_and_the_same_image(demo_server, expected):
    events = list(generate(demo_server, {"progress": True, "num_inference_steps": 12}, stream=True, partial_images=4))
    previews = [event for event in events if event.type == "image_generation.partial_image"]
    steps = [event.step for event in events if event.type == "image_generation.progress"]
    assert [event.partial_image_index for event in previews] == [0, 1, 2, 3]
    assert steps == sorted(steps) and steps[0] < steps[-1] == 12
    assert (events[-1].type, events[-1].seed, events[-1].denoiser_calls_computed) == (
        "image_generation.completed",
        1,
        24,
    )
    openai.types.ImageGenPartialImageEvent.model_validate(previews[0].to_dict())
    openai.types.ImageGenCompletedEvent.model_validate(events[-1].to_dict())
    final = expected(num_inference_steps=12)
    assert same([image_of(events[-1])], [final])
    assert psnr(image_of(previews[-1]), final) > psnr(image_of(previews[0]), final)


def test_a_stream_has_only_what_was_asked_for(demo_server):
    events = generate(demo_server, stream=True, n=2)
    assert [(e.type, e.output_index, e.seed) for e in events] == [
        ("image_generation.completed", i, 1 + i) for i in (0, 1)
    ]


def test_a_refused_stream_has_its_status(demo_server):
    with pytest.raises(openai.BadRequestError) as caught:
        generate(demo_server, stream=True, quality="best")
    assert caught.value.param == "quality"
    assert "auto, exact, low, high" in caught.value.message


def test_nan_is_an_error_and_no_image(demo_server, expected):
    overflowing = {"num_inference_steps": None, "diffusers_kwargs": {"sigmas": [1e39, 0.5]}}
    with pytest.raises(openai.InternalServerError, match=r"NaN.*precision"):
        generate(demo_server, overflowing)
    events = []
    with pytest.raises(openai.APIError, match=r"NaN.*precision"):
        events.extend(generate(demo_server, overflowing, stream=True, partial_images=1))
    assert not events and same([first(generate(demo_server))], [expected()])


def test_edits_by_upload_and_by_url(demo_server, expected):
    want = expected(pipeline=diffusers.FluxImg2ImgPipeline, image=tiny.GRADIENT, strength=0.7)
    edit, extra = demo_server.client.images.edit, QUICK | {"strength": 0.7}
    for source in (
        dict(image=png(tiny.GRADIENT)),
        dict(image=[("../../escape.png", png(tiny.GRADIENT))]),
        dict(images=[{"image_url": data_url(tiny.GRADIENT)}]),
    ):
        assert same([first(edit(prompt=PROMPT, extra_body=extra, **source))], [want])
    assert not [*demo_server.files.rglob("escape.png"), *demo_server.files.parent.glob("escape.png")]
    (event,) = edit(prompt=PROMPT, image=png(tiny.GRADIENT), stream=True, extra_body=extra)
    assert event.type == "image_edit.completed" and same([image_of(event)], [want])


def test_a_mask_is_transparent_where_it_repaints(demo_server, expected):
    white = Image.new("L", (64, 64))
    white.paste(255, (0, 0, 32, 64))
    clear = Image.new("RGBA", (64, 64), "black")
    clear.paste((0, 0, 0, 0), (0, 0, 32, 64))
    want = expected(pipeline=diffusers.FluxInpaintPipeline, image=tiny.GRADIENT, mask_image=white)
    edit = dict(prompt=PROMPT, image=png(tiny.GRADIENT))
    assert same([first(demo_server.client.images.edit(**edit, mask=png(clear), extra_body=QUICK))], [want])
    peers = QUICK | {"mask_image": data_url(white)}
    assert same([first(demo_server.client.images.edit(**edit, extra_body=peers))], [want])


def test_loras_by_name(demo_server, expected, folder):
    pipe = own_pipeline(folder("demo"))
    for name in ("ink", "oil"):
        pipe.load_lora_weights(demo_server.files / f"{name}.safetensors", adapter_name=name)

    def with_loras(**scales):
        pipe.set_adapters(list(scales), list(scales.values()))
        return stock(pipe, 1, **STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3))[0]

    ink, both = with_loras(ink=1), with_loras(ink=0.5, oil=-0.3)
    assert psnr(ink, expected()) < 40 and psnr(ink, both) < 40
    pair = [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": -0.3}]
    assert psnr(first(generate(demo_server, {"lora": {"name": "ink"}})), ink) > 60
    assert psnr(first(generate(demo_server, {"lora": pair})), both) > 60
    form = {"prompt": PROMPT, **QUICK, "lora[][name]": ["ink", "oil"], "lora[][scale]": [0.5, -0.3]}
    for fields in (form, {"prompt": PROMPT, **QUICK, "lora": json.dumps(pair)}):
        reply = demo_server.http.post(ROUTE, data=fields, files={"user": (None, "a form")})
        assert psnr(first(openai.types.ImagesResponse(**reply.json())), both) > 60

    try:
        listed = demo_server.http.post("/v1/set_lora", json={"lora_nickname": ["ink", "oil"], "strength": [0.5, -0.3]})
        assert listed.json()["data"] == demo_server.http.get("/v1/list_loras").json()["data"] == pair
        assert psnr(first(generate(demo_server)), both) > 60
        assert same([first(generate(demo_server, {"lora": []}))], [expected()])
    finally:
        demo_server.http.post("/v1/set_lora", json={"lora_nickname": []})
    assert same([first(generate(demo_server))], [expected()])


def test_quality_picks_a_plan_and_its_steps(demo_server, expected, demo):
    low = generate(demo_server, {"num_inference_steps": None}, quality="low")
    assert (low.num_inference_steps, low.denoiser_calls_computed, low.denoiser_calls_total) == (12, 8, 24)
    local = demo.generate(PROMPT, seed=1, num_inference_steps=12, cache_plan=demo_server.files / "plan.json")
    assert psnr(first(low), local.images[0]) > 60
    for quality in ("auto", "exact", "high"):
        assert same([first(generate(demo_server, quality=quality))], [expected()])
    error = refusal(demo_server.http.post(ROUTE, json={"prompt": PROMPT, "quality": "low", **QUICK}))
    assert error["param"] == "quality" and "ask for 12 steps" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"quality": "standard", "style": "vivid", "background": "auto", "output_compression": 100},
        {"size": "64x64", "width": 64, "height": 64, "n": 1, "num_outputs_per_prompt": 1},
        {"seed": None, "extra_body": {"seed": 1, "num_inference_steps": 3}},
    ],
)
def test_what_other_clients_always_send(fields, demo_server, expected):
    body = {key: value for key, value in ({"prompt": PROMPT} | QUICK | fields).items() if value is not None}
    form = {key: (None, value if isinstance(value, str) else json.dumps(value)) for key, value in body.items()}
    for reply in (demo_server.http.post(ROUTE, json=body), demo_server.http.post(ROUTE, files=form)):
        assert reply.status_code == 200, reply.text
        assert same([first(openai.types.ImagesResponse(**reply.json()))], [expected()])


def test_other_clients_spellings(demo_server):
    assert image_of(generate(demo_server, output_format="jpg").data[0]).format == "JPEG"
    assert demo_server.http.post("/v1/set_lora", json={"lora_nickname": [], "target": "all"}).status_code == 200
    assert (
        refusal(demo_server.http.post("/v1/set_lora", json={"lora_nickname": [], "target": "a"}))["param"] == "target"
    )


def test_a_cache_for_each_request(demo_server):
    skipped = demo_server.metric("denoiser_calls_total", how="skipped")
    fast = generate(demo_server, {"speedup": 2, "num_inference_steps": 16})
    assert (fast.denoiser_calls_computed, fast.denoiser_calls_total) == (16, 32)
    assert demo_server.metric("denoiser_calls_total", how="skipped") == skipped + 16
    settings = {"residual_diff_threshold": 10, "max_warmup_steps": 2}
    cached = generate(demo_server, {"cache_dit_params": settings, "num_inference_steps": 10})
    assert cached.blocks_computed < cached.blocks_total / 2


def test_sixteen_at_once_each_match_their_solo_run(demo_server, expected):
    calls = [dict(prompt=f"a {colour} ring", seed=i, num_inference_steps=4 + i % 3, true_cfg_scale=2 + i % 2)
             for i, colour in enumerate(["red", "blue", "green", "white"] * 4)]  # fmt: skip
    runs, batches = demo_server.metric("batch_size_sum"), demo_server.metric("batch_size_count")
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda call: generate(demo_server, call), calls))
    assert all(psnr(first(reply), expected(**call)) >= 50 for reply, call in zip(replies, calls, strict=True))
    assert demo_server.metric("batch_size_sum") - runs > demo_server.metric("batch_size_count") - batches
    assert demo_server.metric("embedding_cache_hits_total") > 0
    assert demo_server.metric("stage_seconds_count", stage="denoise") >= 16
    assert demo_server.metric("memory_bytes", kind="allocated") > 2**20


def test_a_hundred_disconnects_leave_nothing_behind(demo_server, expected):
    def descriptors():
        return demo_server.worker.num_fds() + demo_server.worker.parent().num_fds()

    generate(demo_server)
    before, cancelled = descriptors(), demo_server.metric("jobs_total", outcome="cancelled")
    completed, logged = demo_server.metric("jobs_total", outcome="completed"), len(demo_server.log)

    def leave(number):
        body = {"prompt": PROMPT, "num_inference_steps": 500 if number % 4 else 1, "stream": number % 3 == 0}
        with hanging_up(demo_server, ROUTE, body):
            time.sleep(random.Random(number).uniform(0, 0.15))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(leave, range(100)))
    demo_server.idle()
    assert demo_server.metric("jobs_total", outcome="cancelled") > cancelled
    assert demo_server.metric("jobs_total", outcome="completed") <= completed + 25
    assert same([first(generate(demo_server))], [expected()])
    wait_for(lambda: descriptors() <= before, "descriptors to close")
    assert not [line for line in demo_server.log[logged:].splitlines() if line.split()[2:3] == ["ERROR"]]


def test_a_repeated_key_gets_the_same_reply(demo_server):
    def send(prompt=PROMPT):
        body = {"prompt": prompt, "num_inference_steps": 8}
        return demo_server.http.post(ROUTE, json=body, headers={"Idempotency-Key": "image"})

    completed = demo_server.metric("jobs_total", outcome="completed")
    with ThreadPoolExecutor(3) as pool:
        replies = [reply.json() for reply in pool.map(send, [PROMPT] * 3)]
    assert replies == [send().json()] * 3 and replies[0]["data"][0]["b64_json"]
    assert demo_server.metric("jobs_total", outcome="completed") == completed + 1
    assert refusal(send("another"), 422)["param"] == "Idempotency-Key"


def test_sleeping_and_waking(demo_server, expected):
    worker = demo_server.worker
    try:
        assert demo_server.http.post("/sleep").json() == {"status": "asleep"}
        assert "/wake_up" in refusal(demo_server.http.post(ROUTE, json={"prompt": PROMPT}), 503)["message"]
    finally:
        assert demo_server.http.post("/wake_up").json() == {"status": "ok"}
    assert same([first(generate(demo_server))], [expected()])
    assert demo_server.worker == worker


def test_the_model_says_what_it_takes(demo_server):
    (model,) = demo_server.client.models.list()
    assert model == demo_server.client.models.retrieve("demo")
    assert (model.output, model.takes_image, model.takes_mask) == ("picture", True, True)
    assert STANDARD_CALL.items() <= model.fields.items()
    assert "guidance_scale" not in model.fields | model.edit_fields  # these weights have no input for it
    assert [(plan["name"], plan["steps"]) for plan in model.plans] == [("low", 12), ("high", None)]
    assert model.plans[0]["score"]["mean_psnr"] == 31
    assert model.loras == [{"name": "ink", "scale": 0}, {"name": "oil", "scale": 0}]
    assert model.limits["max_steps"] == 500
    with pytest.raises(openai.NotFoundError):
        demo_server.client.models.retrieve("dall-e-3")


def test_the_docs_example_prints_its_seeds(demo_server, capsys):
    exec(blocks("docs/reference/api.md", "py")[0].replace("http://localhost:30000", demo_server.url), {})
    assert capsys.readouterr().out.startswith("[1, 2] ")


def test_the_requests_of_sglangs_benchmark_client(demo_server):
    """It takes the model's name from /v1/model_info, warms up with one step, and uploads with no media type."""
    http = demo_server.http
    fields = dict(model=http.get("/v1/model_info").json()["model_path"], prompt=PROMPT, response_format="b64_json")
    fields |= dict(n=2, size="64x64", num_inference_steps=1, guidance_scale=3.0)
    upload = {"image": ("input.png", png(tiny.GRADIENT), "application/octet-stream")}
    for reply in (http.post(ROUTE, json=fields), http.post("/v1/images/edits", data=fields, files=upload)):
        assert len(reply.json()["data"]) == 2 and reply.json()["peak_memory_mb"] > 0


@pytest.mark.parametrize("task", [[], ["--task", "image-to-image"]])
def test_bench_serve(task, demo_server, cli):
    flags = ["--num-prompts", 2, "--width", 64, "--height", 64, "--num-inference-steps", 2, *task]
    run = cli("bench", "serve", "--base-url", demo_server.url, *flags)
    assert (run.status, run.err) == (0, "") and "-image with demo" in run.out
