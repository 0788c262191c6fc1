"""Input past a stated limit is refused before it takes much memory or CPU time, which rlimits cap here."""

import io
import json
import resource
import struct
import subprocess
import sys
import zlib
from base64 import b64encode

import psutil
import pytest
from PIL import Image

from impasto import RequestError
from impasto.graph import load_config

from graph_server import GraphServer, asking
from helpers import QUICK
from serving import data_url, refusal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the caps")

STAGE = "stages:\n- name: a\n  factory: json.loads\n  terminal: true\n  factory_args:\n"
ALIASES = "    a0: &a0 x\n" + "".join(f"    a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
RUN = """
import json, resource, sys
from impasto import RequestError
from impasto.accelerators.forecast.plan import load_plans
from impasto.cli.main import main
from impasto.media.image import read_image
import psutil
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 768 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for first, *rest in json.load(sys.stdin):
    try:
        globals()[first](*rest) if first in ("load_plans", "read_image") else main([first, *rest])
    except RequestError as error:
        print(error, file=sys.stderr)
"""


def png_claiming(side):
    """Return a small PNG whose header claims this width and height."""
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def png_with_chunks(count):
    """Return a PNG with that many empty chunks."""
    data = png_claiming(1)
    return data[:33] + (bytes(4) + b"abCd" + struct.pack(">I", zlib.crc32(b"abCd"))) * count + data[33:]


def test_files_and_flags(tmp_path):
    def file(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    with (tmp_path / "huge.png").open("wb") as sparse:
        sparse.truncate(2**36)
    generate = ["generate", "--model-path", "demo"]
    config, prompts, graph = [*generate, "--config"], [*generate, "--prompt-path"], ["graph", "check"]
    chain = [{"name": f"s{n}", "factory": "a.b", "next": f"s{n + 1}"} for n in range(257)]
    cases = [
        *(([*words, "/dev/zero"], "16 MB") for words in (config, prompts, ["load_plans"])),
        ([*config, file("aliases.yaml", f"diffusers_kwargs:\n{ALIASES}device: *a12")], "100000 values"),
        ([*config, file("text.yaml", f"a: &a {'x' * 10**6}\nprompt: [{'*a, ' * 9999}]")], "100000 values"),
        ([*config, file("long.yaml", f"prompt: [{'a,' * 7_000_000}]")], "100000 values"),
        ([*config, file("deep.yaml", "- " * 100_000)], "32 levels"),
        ([*config, file("deep.json", "[" * 100_000)], "32 levels"),
        ([*generate, "--diffusers-kwargs", '{"a":' * 500 + "1" + "}" * 500], "32 levels"),
        (["load_plans", file("plan.json", "[" + "{}," * 5_000_000)], "1000000 values"),
        ([*prompts, file("prompts.txt", "a\n" * 8_000_000)], "100,000 prompts"),
        ([*generate, "--num-outputs-per-prompt", "100", "--prompt", *["a"] * 1001], "100,000"),
        ([*graph, file("graph.yaml", STAGE + ALIASES)], "100000 values"),
        ([*graph, file("loop.yaml", STAGE + "    a: &a [*a]")], "100000 values"),
        ([*graph, file("chain.json", json.dumps({"stages": chain}))], "256 stages"),
        ([*graph, "voice", "--env-defaults", "[" * 100], "32 levels"),
        ([*config, file("pieces.png", png_with_chunks(100_000))], "pieces"),
        *((["read_image", name], "512 MB") for name in ("/dev/zero", "huge.png")),
        *((["read_image", file(f"{side}.png", png_claiming(side))], "67,108,864 pixels") for side in (9000, 90000)),
    ]
    words = json.dumps([words for words, _ in cases])
    done = subprocess.run([sys.executable, "-c", RUN], input=words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, limit) in zip(done.stderr.splitlines(), cases, strict=True):
        assert "limit of" in line and limit in line


def test_cyclic_and_huge_python_values(demo):
    endless, doubling = {}, ["a"]
    endless["a"] = endless
    for _ in range(30):
        doubling = [doubling] * 9
    for value, limit in ((endless, "32 levels"), (doubling, "1000000 values"), (10**5000, "for any number")):
        with pytest.raises(RequestError, match=f"diffusers_kwargs: .*{limit}"):
            demo.submit(**QUICK, diffusers_kwargs={"joint_attention_kwargs": {"a": value}})
        with pytest.raises(RequestError, match=f"runtime_overrides: .*{limit}"):
            load_config("voice", runtime_overrides={"a": {"a": value}})


def test_bodies(tmp_path):
    size, form, parts = 24 * 2**20, "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"
    part = b'--x\r\nContent-Disposition: form-data; name="extra_body[]"\r\n\r\n[%s1]\r\n' % (b"[]," * 8000)

    def chat(*content):
        return json.dumps({"messages": asking(content)})

    def image_part(url):
        return {"type": "image_url", "image_url": {"url": url}}

    cases = [
        ("application/json", b'{"messages": [' + b"[]," * (size // 3), "100000 values"),
        ("application/json", b'{"messages": ' + b"[" * 50_000, "32 levels"),
        ("application/json", chat(*[image_part(data_url(Image.new("1", (4096, 4096))))] * 32), "134,217,728 pixels"),
        (
            "application/json",
            chat(image_part(f"data:;base64,{b64encode(png_with_chunks(100_000)).decode()}")),
            "54,687 pieces",
        ),
        ("application/json", chat(*[{"type": "text", "text": "a" * 600_000}] * 2), "1000000 characters"),
        (form, b"user=" + b"%41" * (size // 3), "1000000 escapes"),
        (parts, part * 999 + b"--x--\r\n", "100000 values"),
    ]
    with GraphServer(tmp_path, "--max-body-mb", 25) as server:
        for process in (psutil.Process(server.process.pid), server.worker):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 256 * 2**20,) * 2)
        for kind, body, limit in cases:
            reply = server.http.post("/v1/chat/completions", content=body, headers={"Content-Type": kind})
            assert f"limit of {limit}" in refusal(reply)["message"]
        upload = (bytes(2**20) for _ in range(300))
        assert "25 MB" in refusal(server.http.post("/v1/audio/transcriptions", content=upload), 413)["message"]
        assert server.chat("still here").choices[0].message.content == "still here "
