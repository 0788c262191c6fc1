"""Bad input, limits, and what a client may never reach or see."""

import json
import subprocess
import sys
import time

import httpx
import psutil
import pytest
from openai.types import image_edit_params, image_generate_params, video_create_params
from PIL import Image

from impasto.server.openai import bodies

import tiny
from helpers import PROMPT
from serving import data_url, image_of, png, refusal

ROUTE, EDITS = "/v1/images/generations", "/v1/images/edits"
QUICK = dict(prompt=PROMPT, seed=1, num_inference_steps=2)
LARGE = Image.new("RGB", (129, 128))

BAD = [
    ({"num_inferense_steps": 3}, "num_inferense_steps", "did you mean num_inference_steps"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": ["a", "b"]}, "prompt", "string"),
    ({"prompt": "\ud800"}, "prompt", "UTF-8"),
    ({"seed": 2**64}, "seed", "limit"),
    ({"seed": True}, "seed", "number"),
    ({"guidance_scale": float("nan")}, "guidance_scale", "finite"),
    ({"num_inference_steps": 0}, "num_inference_steps", "1"),
    ({"num_inference_steps": 501}, "num_inference_steps", "limit of 500"),
    ({"num_inference_steps": 99_999}, "num_inference_steps", "limit of 500"),
    ({"max_sequence_length": 16384}, "max_sequence_length", "limit of 2,048"),
    ({"max_sequence_length": 99_999}, "max_sequence_length", "limit of 2,048"),
    ({"flow_shift": 1e-14}, "flow_shift", "0.001"),
    ({"n": 5}, "n", "limit of 4"),
    ({"n": 10**6}, "n", "limit of 4"),
    ({"n": str(10**30)}, "n", "limit"),
    ({"size": "-32x64"}, "size", "WIDTHxHEIGHT"),
    ({"size": "0x64"}, "size", "1"),
    ({"size": "99999x99999"}, "size", "limit of 16,384"),
    ({"width": 9000, "height": 1}, "width", "8192"),
    ({"size": "256x128"}, "size", "limit of 16,384"),
    ({"size": "64x64", "width": 64, "height": 32}, "width", "size"),
    ({"size": "1x1"}, "size", "cannot take this size; try"),
    ({"n": 1, "num_outputs_per_prompt": 2}, "num_outputs_per_prompt", "with n"),
    ({"extra_body": {"seed": 2}}, "seed", "twice"),
    ({"extra_body": {"sed": 2}}, "sed", "did you mean seed"),
    ({"extra_body": [1]}, "extra_body", "object"),
    ({"diffusers_kwargs": {"negative_ip_adapter_image": 3}}, "diffusers_kwargs", "cannot take it"),
    ({"priority": 6}, "priority", "5"),
    ({"partial_images": 2}, "partial_images", "stream"),
    ({"partial_images": 17, "stream": True}, "partial_images", "16"),
    ({"stream": True, "response_format": "url"}, "response_format", "stream"),
    ({"output_compression": 50}, "output_compression", "jpeg"),
    ({"output_format": "svg"}, "output_format", "png"),
    ({"background": "transparent"}, "background", "opaque"),
    ({"style": "natural"}, "style", "not supported"),
    ({"guidance_scale_2": 2}, "guidance_scale_2", "does not take it"),
    ({"quality": "low", "speedup": 2}, "speedup", "quality"),
    ({"cache_dit_params": {"treshold": 1}}, "cache_dit_params", "treshold"),
    ({"lora": "inc"}, "lora", "did you mean ink"),
    ({"lora": ["ink", "ink"]}, "lora", "twice"),
    ({"lora": {"name": "ink", "target": "transformer_2"}}, "lora", "no 'transformer_2'"),
    ({"lora": {"name": "ink", "scale": 1000}}, "lora", "100"),
    ({"diffusers_kwargs": {"height": 512}}, "height", "limit of 16,384"),
    ({"diffusers_kwargs": {"sigmas": [0.5] * 501}, "num_inference_steps": None}, "num_inference_steps", "500"),
    ({"diffusers_kwargs": {"num_images_per_prompt": 50}}, "diffusers_kwargs", "n does"),
    ({"diffusers_kwargs": {"prompt": ["a"] * 50}, "prompt": None}, "diffusers_kwargs", "one text"),
    ({"diffusers_kwargs": {"prompt_2": ["a"] * 50}}, "diffusers_kwargs", "one text"),
    ({"diffusers_kwargs": {"prompt_2": "a" * 100_001}}, "diffusers_kwargs", "100000 characters"),
    ({"diffusers_kwargs": {"sigmas": 1}}, "diffusers_kwargs", "list of numbers"),
    ({"lora": [{"scale": 1}]}, "lora", "a name"),
    ({"diffusers_kwargs": {"output_type": "latent"}}, "diffusers_kwargs", "set by the server"),
    ({"diffusers_kwargs": {"callback_on_step_end": 1}}, "diffusers_kwargs", "set by the server"),
    ({"diffusers_kwargs": {"latents": [0]}}, "diffusers_kwargs", "tensor"),
    ({"diffusers_kwargs": {"ip_adapter_image": data_url(LARGE)}}, "diffusers_kwargs", "16,384 pixels"),
    ({"diffusers_kwargs": json.loads('{"a":' * 20 + "1" + "}" * 20)}, "diffusers_kwargs", "nested"),
]


@pytest.mark.parametrize(("fields", "param", "words"), BAD, ids=[f"{n}-{row[1]}" for n, row in enumerate(BAD)])
def test_a_bad_field_is_named(fields, param, words, demo_server):
    reply = demo_server.http.post(ROUTE, content=json.dumps(QUICK | fields))
    error = refusal(reply)
    assert error["param"] == param and error["message"].startswith(f"{param}: ") and words in error["message"]
    assert reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (image_generate_params.ImageGenerateParamsStreaming, bodies.ImageGeneration),
        (image_edit_params.ImageEditParamsStreaming, bodies.ImageEdit),
        (video_create_params.VideoCreateParams, bodies.VideoCreation),
    ],
)
def test_each_field_of_the_sdk_is_taken_or_refused_with_a_reason(theirs, ours):
    assert theirs.__annotations__.keys() <= {*ours.model_fields, *ours.unsupported}


def test_bodies_and_routes_that_make_no_sense(demo_server):
    post = demo_server.http.post
    for body in (b"{", b"[]", b"[" * 100_000, b"\xff\xfe\x00"):
        assert "body" in refusal(post(ROUTE, content=body, headers={"Content-Type": "application/json"}))["message"]
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert "form" in refusal(post(ROUTE, content=b"nonsense", headers={"Content-Type": kind}))["message"]
    cut = b'--x\r\nContent-Disposition: form-data; name="seed"\r\n\r\n1'
    assert "closing" in refusal(post(ROUTE, content=cut, headers={"Content-Type": kind}))["message"]
    refusal(post(ROUTE, content=b"a", headers={"Content-Type": "text/csv"}), 415)
    refusal(post("/v1/images/variations"), 404)
    refusal(demo_server.http.get(ROUTE), 405)
    assert refusal(post(ROUTE, json=QUICK | {"model": "dall-e-3"}), 404)["param"] == "model"
    assert ROUTE in refusal(post("/v1/videos", json=QUICK))["message"]
    assert refusal(demo_server.http.get("/v1/videos?limit=many"))["param"] == "limit"
    assert refusal(post("/sleep?level=2"))["param"] == "level"
    uneven = {"lora[][name]": ["ink", "oil"], "lora[][scale]": [2]}
    assert refusal(post(ROUTE, data=QUICK | uneven))["param"] == "lora"


def test_the_size_of_a_body_is_limited_however_it_comes(demo_server):
    for content in (bytes(2**20 + 1), iter([bytes(2**19)] * 3)):
        assert "1 MB" in refusal(demo_server.http.post(ROUTE, content=content), 413)["message"]


@pytest.mark.parametrize(
    ("files", "param", "words"),
    [
        ({"image": png(LARGE)}, "image", "16,384 pixels"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n"}, "image", "not an image"),
        ({"image": png(tiny.GRADIENT)[:60]}, "image", "cannot read"),
        ({"image": png(tiny.GRADIENT), "mask": png(LARGE)}, "mask", "16,384 pixels"),
        ({"mask": png(tiny.GRADIENT)}, "image", "required"),
    ],
    ids=["large", "postscript", "cut short", "large mask", "none"],
)
def test_bad_uploads(files, param, words, demo_server):
    error = refusal(demo_server.http.post(EDITS, data=QUICK, files=files))
    assert error["param"] == param and words in error["message"]


def test_no_field_names_a_file_on_the_server(demo_server):
    image, plan, lora = (str(demo_server.files / name) for name in ("secret.png", "plan.json", "ink.safetensors"))
    tiny.GRADIENT.save(image)
    attempts = [
        (EDITS, {"image": image}),
        (EDITS, {"images": [{"image_url": f"file://{image}"}]}),
        (EDITS, {"image": data_url(tiny.GRADIENT), "mask": image}),
        *((ROUTE, {field: image}) for field in ("image_path", "prompt_path", "output_file_path")),
        *((ROUTE, {field: plan}) for field in ("quality", "cache_plan", "cache_dit_config", "cache_dit_params")),
        *((ROUTE, {"lora": choice}) for choice in (lora, {"path": lora}, {"name": "x", "local_path": lora})),
        *((ROUTE, {"diffusers_kwargs": {key: image}}) for key in ("image", "image_path", "prompt_path", "video")),
        (ROUTE, {"diffusers_kwargs": {"ip_adapter_image": [[image]]}}),
        (ROUTE, {"diffusers_kwargs": {"joint_attention_kwargs": {"a": [image]}}}),
    ]
    for route, fields in attempts:
        assert refusal(demo_server.http.post(route, json=QUICK | fields))["param"] in fields, fields
    assert refusal(demo_server.http.post("/v1/set_lora", json={"lora_nickname": "x", "lora_path": lora}))["param"]
    for path in ("/v1/images/..%2F..%2Fsecret.png/content", "/playground/..%2Fapp.py", "/v1/videos/%2E%2E/content"):
        refusal(demo_server.http.get(path), 404)


def test_no_reply_shows_a_path(demo_server, folder):
    reply = demo_server.client.images.generate(prompt=PROMPT, quality="low", extra_body={"lora": "ink"})
    record = image_of(reply.data[0]).info["impasto"]
    assert json.loads(record)["seed"] == reply.data[0].seed
    assert "fitted for lora" in reply.warnings[0]
    for text in (record, str(reply.warnings), demo_server.http.get("/v1/models").text):
        assert demo_server.files.name not in text and str(folder("demo")) not in text


def test_urls_are_fetched_from_allowed_hosts_only(demo_server, sites):
    def edit(url):
        return demo_server.http.post(EDITS, json=QUICK | {"images": [{"image_url": url}]})

    allowed, other = sites.allowed, sites.other
    want = edit(data_url(tiny.GRADIENT)).json()["data"]
    assert edit(f"{allowed.url}/image").json()["data"] == want
    assert edit(f"{allowed.url}/away?to=/image").json()["data"] == want
    for url in (
        f"{other.url}/image",
        f"{allowed.url}/away?to={other.url}/image",
        f"http://{allowed.host}@{other.host}/image",
    ):
        assert "--allowed-media-domains" in refusal(edit(url))["message"]
    assert other.asked == []
    for path, words in (("huge", "1 MB"), ("loop", "redirects"), ("missing", "404")):
        assert words in refusal(edit(f"{allowed.url}/{path}"))["message"]


def test_other_sites_pages_are_turned_away(demo_server, sites):
    def post(**headers):
        return demo_server.http.post(ROUTE, json=QUICK, headers={k.replace("_", "-"): v for k, v in headers.items()})

    assert refusal(post(Origin=sites.other.url), 403)["code"] == "cross_origin"
    assert refusal(post(Origin="null"), 403)["code"] == "cross_origin"
    assert refusal(post(Sec_Fetch_Site="same-site"), 403)["code"] == "cross_origin"
    rebound = f"site.invalid:{demo_server.port}"
    assert refusal(post(Host=rebound, Origin=f"http://{rebound}"), 403)["code"] == "unknown_host"
    assert post(Origin=demo_server.url).status_code == post(Host=f"localhost:{demo_server.port}").status_code == 200


def test_a_clients_text_stays_text(demo_server):
    forged = "\n2030-01-01 ERROR forged\x1b[2J<script>"
    assert demo_server.http.post(ROUTE, json=QUICK | {"prompt": forged * 50, "user": forged}).status_code == 200
    reply = demo_server.http.get(httpx.URL("/v1/videos/%0A2030-01-01%1B<script>"))
    assert reply.headers["content-type"] == "application/json" and reply.headers["x-content-type-options"] == "nosniff"
    assert "forged" in demo_server.log
    assert "\n2030" not in demo_server.log and "\x1b" not in demo_server.log


def test_the_pages_need_nothing_from_elsewhere(demo_server):
    for path in ("/", "/docs"):
        page = demo_server.http.get(path)
        assert page.headers["content-type"].startswith("text/html")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert 'src="http' not in page.text and 'href="http' not in page.text
    assert "cache_dit_params" in page.text
    paths = demo_server.http.get("/openapi.json").json()["paths"]
    body = paths[EDITS]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert body["properties"].keys() == bodies.ImageEdit.model_fields.keys()
    assert body["properties"]["priority"]["maximum"] == 5 and "$ref" not in json.dumps(body)


def test_only_the_http_port_listens(demo_server):
    processes = [demo_server.worker, demo_server.worker.parent()]
    sockets = [found for process in processes for found in process.net_connections("all")]
    assert [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", demo_server.port)]
    assert not [found for found in sockets if isinstance(found.laddr, str) and found.laddr]  # no named Unix socket
    assert (demo_server.state_dir.stat().st_mode & 0o077) == 0


def test_the_http_process_does_not_import_torch():
    code = "import sys, impasto.cli.main, impasto.server.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_idle_means_no_work(demo_server):
    def ticks():
        return sum(sum(process.cpu_times()[:2]) for process in (demo_server.worker, demo_server.worker.parent()))

    def rests():
        before = ticks()
        time.sleep(1)
        return ticks() - before < 0.035

    demo_server.idle()
    assert any(rests() for _ in range(5))  # it may still be clearing up after the last request
