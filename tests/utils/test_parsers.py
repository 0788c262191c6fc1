"""Fuzz tests of Impasto's own parsers. On damaged input, each gives the right value or a one-line error."""

import asyncio
import base64
import io
import json
import math
from pathlib import Path
from urllib.parse import urlencode

import httpx
import hypothesis.strategies as st
import numpy as np
import pillow_heif
import pytest
import safetensors.numpy
import yaml
from hypothesis import example, given
from PIL import Image, PngImagePlugin
from starlette.requests import Request as HttpRequest

from impasto import RequestError
from impasto.accelerators.forecast.plan import load_plans
from impasto.cli.config import ConfigFile, with_config
from impasto.cli.main import _parser
from impasto.media.audio import read_audio, read_audio_input
from impasto.media.image import read_image
from impasto.media.opening import IMAGE_FORMATS
from impasto.media.sniff import kind_of
from impasto.media.tensors import read_tensor
from impasto.media.video import read_video
from impasto.options import ModelOptions, OutputOptions, TuneOptions
from impasto.request import Request, read_prompts
from impasto.server.http.forms import read_values
from impasto.server.http.uploads import Loader
from impasto.server.openai.bodies import STRUCTURED, ImageEdit, ImageGeneration, VideoCreation
from impasto.server.openai.graph_bodies import Chat, Speech, Transcription
from impasto.server.options import ServeOptions
from impasto.server.routes.chat import read_messages
from impasto.utils.parsing import parse_json, parse_yaml

import clips
import tiny
from fuzzing import NUMBERS, WORDS, any_value, corrupted, damaged, taken_or_refused
from graph_server import recording
from serving import png

PLAN = json.loads((Path(__file__).parents[1] / "promises/stored/plan-v2.json").read_text())
SYNTAX = [*b"""[ ] { } : , - ? " ' \\ & * ! | > # % --- <<: &a *a !!int !!bool !!set !!binary 0x_ 1e999""".split()]
SYNTAX += [b"", b" ", b"\t", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"\\ud800", b"2024-13-45", b"9" * 5000]
BYTES = [b"", b"\0", b"\xff", b"\0\0\0\0", b"\x7f\xff\xff\xff", b"\x01", b"\x10"]
CONFIG = {"model-path": "demo", "prompt": ["a", "b"], "seed": 1, "diffusers_kwargs": {"eta": 0.5}, "gpu_ids": "0"}
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.text('a[{,"\\猫 '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a,"', max_size=2), inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def count(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count, members))


@given(PLAIN)
def test_data_round_trips_and_brackets_in_strings_are_not_counted(value):
    assert parse_json(json.dumps(value), "it", most=2 * count(value)) == value
    assert parse_yaml(yaml.safe_dump(value), "it") == value
    with pytest.raises(RequestError, match="over the limit"):
        parse_json(json.dumps([value]), "it", most=count(value))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[0042, 089, 1_000, 0x1f, +1]", [42, 89, 1000, 31, 1]),
        ("[1e-3, 1E3, .5, -.inf]", [0.001, 1000, 0.5, -math.inf]),
        ("[16:9, 2024-05-01, 1.2.3, 1024x768, =]", ["16:9", "2024-05-01", "1.2.3", "1024x768", "="]),
        ("[yes, Off, ~]", [True, False, None]),
        ("- &a {x: 1, y: 2}\n- {<<: *a, y: 3}", [{"x": 1, "y": 2}, {"x": 1, "y": 3}]),
    ],
)
def test_yaml_means_what_it_looks_like(text, value):
    assert parse_yaml(text, "it") == value


def test_a_key_that_is_given_twice_is_refused():
    with pytest.raises(RequestError, match="'seed' twice in the map that starts at line 2"):
        parse_yaml("a:\n  seed: 1\n  b: [seed]\n  seed: 2", "it")
    with pytest.raises(RequestError, match="'seed' twice"):
        parse_json('{"a": {"seed": 1, "seed": 2}}', "it")


@pytest.mark.parametrize("line", ["\tseed: 1", "seed:\xa01", "```"])
def test_an_error_in_yaml_shows_what_an_editor_hides(line):
    with pytest.raises(RequestError) as refused:
        parse_yaml(f"a: [b]\n{line}\nc: d", "it")
    assert f"line 2, {line!r}" in str(refused.value)


def with_record(text):
    info = PngImagePlugin.PngInfo()
    info.add_text("impasto", text.decode("latin-1"))
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


def options_of(values):
    for schema in (ModelOptions, Request, OutputOptions, TuneOptions, ServeOptions):
        with taken_or_refused():
            schema.parse(schema.pick(values))


@given(
    st.tuples(st.just("c.yaml"), corrupted(yaml.safe_dump(CONFIG).encode(), SYNTAX))
    | st.tuples(st.just("c.json"), corrupted(json.dumps(CONFIG).encode(), SYNTAX))
    | st.tuples(st.just("c.png"), corrupted(b'{"prompt": "a", "seed": [1]}', SYNTAX).map(with_record))
    | st.tuples(st.just("c.png"), corrupted(with_record(b'{"seed": 1}'), BYTES))
)
@example(("c.yaml", b"seed: !!bool x"))
@example(("c.yaml", b"seed: !!timestamp x"))
@example(("c.json", b'{"seed": %s}' % (b"9" * 5000)))
@example(("c.png", with_record(b'{"seed": ' + b"[" * 5000)))
def test_config_files(scratch, file):
    (path := scratch / file[0]).write_bytes(file[1])
    with taken_or_refused():
        options_of(with_config({}, ConfigFile(path), [*ModelOptions.model_fields, *Request.model_fields]))


PARSERS = {command: _parser(command) for command in ("generate", "serve", "tune")}


@given(st.sampled_from(list(PARSERS)), st.data())
def test_flags_and_the_same_in_a_file(scratch, command, data):
    parser = PARSERS[command]
    names = st.sampled_from(parser.fields)
    values = st.lists(st.sampled_from([*map(str, NUMBERS), *WORDS, "{", "{}", "0,1", "a=b", "[::1]:1"]), max_size=2)
    typed = data.draw(st.dictionaries(names, values, max_size=2))
    stored = data.draw(st.dictionaries(names, any_value(), max_size=2))
    (path := scratch / "flags.json").write_text(json.dumps({"model_path": "demo"} | stored))
    words = [word for name, given in typed.items() for word in (f"--{name}", *given)]
    with taken_or_refused():
        options_of(with_config(parser.parse(["--config", str(path), *words]), ConfigFile(path), parser.fields))


@given(
    st.lists(st.text('a, #\t猫\u2028"', max_size=5), min_size=1).filter(lambda lines: "".join(lines).strip()),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_prompt_files(scratch, lines, newline, encoding):
    (path := scratch / "prompts.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(path) == [line.strip() for line in lines if line.strip()]


@given(damaged(PLAN, any_value()) | damaged({"version": 2, "plans": [PLAN]}, any_value()))
@example(PLAN | {"fitted_for": PLAN["fitted_for"] | {"model": "\udcff"}})
@example(PLAN | {"cache_config": {"residual_diff_threshold": math.nan}})
def test_plan_files(scratch, plan):
    (path := scratch / "plan.json").write_text(json.dumps(plan))
    with taken_or_refused():
        loaded = load_plans(path)
        loaded.save(path)
        assert load_plans(path) == loaded


def encoded(format):
    pillow_heif.register_heif_opener()
    tiny.GRADIENT.resize((4, 4)).save(file := io.BytesIO(), format)
    return file.getvalue()


@given(st.one_of([corrupted(encoded(format), BYTES) for format in IMAGE_FORMATS]))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_images(data):
    with taken_or_refused():
        assert read_image(data).mode == "RGB"


@given(corrupted(recording(seconds=0.001), BYTES) | corrupted(recording(0, 0.01, "flac", "flac")[:300], BYTES))
def test_audio(data):
    with taken_or_refused():
        audio = read_audio(data, "file", max_seconds=1)
        assert 0 < audio.samples.shape[1] <= audio.rate and abs(audio.samples).max() <= 1


def animated(format):
    first, second = map(Image.fromarray, clips.numbered(2))
    first.save(file := io.BytesIO(), format, save_all=True, append_images=[second])
    return file.getvalue()


CLIPS = [clips.with_sound(clips.tone(8000, 0.2), 8000, muxer) for muxer in ("mp4", "matroska", "avi", "mpegts")]


@given(st.one_of([corrupted(data, BYTES) for data in (*CLIPS, *map(animated, ("GIF", "PNG", "WEBP", "AVIF")))]))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_videos(data):
    assert kind_of(data) != "tensor"
    with taken_or_refused():
        frames = read_video(data, max_frames=20, max_pixels=10_000).frames
        assert 0 < len(frames) <= 20 and {(frame.mode, frame.size) for frame in frames} == {("RGB", frames[0].size)}
    with taken_or_refused():
        samples = read_audio_input(data, "audio_path", 8000, 2, max_seconds=1).samples
        assert len(samples) == 2 and 0 < samples.shape[1] <= 8001


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@given(
    st.one_of([corrupted(data, SYNTAX + BYTES) for data in (npy(np.eye(2)), safetensors.numpy.save({"a": np.eye(2)}))])
)
@pytest.mark.filterwarnings("ignore")
def test_tensors(data):
    with taken_or_refused():
        assert read_tensor(data, "latents").nbytes < len(data)


def posted(content, kind):
    async def receive():
        return {"type": "http.request", "body": content}

    request = HttpRequest({"type": "http", "headers": [(b"content-type", kind.encode())]}, receive)
    return asyncio.run(read_values(request, STRUCTURED))


FORM = {"size": "64x64", "lora[][name]": "a", "lora[][scale]": "2", "diffusers_kwargs": '{"eta": [1]}'}
MULTIPART = httpx.Request(
    "POST", "/", data=FORM, files={"image[]": b"1"}, headers={"Content-Type": "multipart/form-data; boundary=x"}
).read()
CHARSETS = [b"; charset=" + name for name in (b"utf-16", b"hex", b"idna", b"unicode_escape", b"nothing")]


@given(
    st.tuples(corrupted(urlencode(FORM, safe="[]").encode(), SYNTAX), st.just("application/x-www-form-urlencoded"))
    | st.tuples(corrupted(json.dumps(FORM).encode(), SYNTAX), st.just("application/json"))
    | st.tuples(
        corrupted(MULTIPART, [*SYNTAX, b"\r\n--x\r\n", b"[]", b"[0]"]),
        st.sampled_from([b"", b"", *CHARSETS]).map(lambda more: "multipart/form-data; boundary=x" + more.decode()),
    )
)
def test_bodies(body):
    with taken_or_refused():
        ImageEdit.parse(posted(*body))


@given(st.sampled_from([ImageGeneration, ImageEdit, VideoCreation, Chat, Speech, Transcription]), st.data())
def test_fields(schema, data):
    names = st.sampled_from([*schema.model_fields, *schema.unsupported])
    values = data.draw(st.dictionaries(names, any_value(["name", "scale", "id", "voice", "image_url"]), max_size=2))
    with taken_or_refused():
        schema.parse(posted(json.dumps(values).encode(), "application/json"))


@given(st.text("0123456789x\xd7X-+. \n٣", max_size=6) | st.from_regex(r"[0-9]{1,11}x[0-9]{1,11}", fullmatch=True))
def test_sizes(size):
    sides = size.split("x")
    if len(sides) == 2 and all(side.isascii() and side.isdigit() and len(side) < 10 for side in sides):
        assert ImageGeneration.parse({"size": size}).size == size
    else:
        with pytest.raises(RequestError, match="size: should be WIDTHxHEIGHT"):
            ImageGeneration.parse({"size": size})


def loaded(use):
    """Run `use` with a loader that allows no host, like a server's default one."""

    async def run():
        return await use(Loader(ServeOptions()))

    return asyncio.run(run())


@given(st.binary(max_size=20), st.sampled_from([base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode]))
@example(b"\xff\xff\xff123", base64.urlsafe_b64encode)
def test_a_data_url_gives_its_bytes_or_is_refused(data, encode):
    url = f"DATA:image/png;BASE64,{encode(data).decode()}"
    if {"-", "_"} & {*url}:
        with pytest.raises(RequestError, match="not a valid data: URL"):
            loaded(lambda loader: loader.load(url, "image"))
    else:
        assert loaded(lambda loader: loader.load(url, "image")) == data


PARTS = [
    {"type": "text", "text": "a"},
    {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(png(tiny.GRADIENT)).decode()}},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
]
URLS = corrupted(b"http://localhost:1/a", [*SYNTAX, b"@", b"xn--", b"[::1]"]).map(lambda url: url.decode("latin-1"))


@given(
    damaged({"role": "assistant", "content": PARTS, "audio": {"transcript": "a"}}, any_value(["a", "url"]) | URLS), URLS
)
def test_chat_messages_and_urls(message, url):
    with taken_or_refused():
        messages = posted(json.dumps({"messages": [message]}).encode(), "application/json")["messages"]
        assert loaded(lambda loader: read_messages(messages, (), loader))[0]["content"]
    with pytest.raises(RequestError):
        loaded(lambda loader: loader.load(url, "image"))
