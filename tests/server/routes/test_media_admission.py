"""Media of every kind in a body: what reaches the pipeline, and what the limits and guards refuse."""

import functools
import io
import json

import diffusers as D
import numpy as np
import openai
import pytest
import safetensors.torch
import torch
from admission import admitted, url_of
from PIL import Image

from impasto.engine.open_model import open_model
from impasto.errors import ImpastoError
from impasto.models.sampling.signature import signature_of
from impasto.server.worker.diffusion.card import card_of
from impasto.server.worker.diffusion.extras import check_client_extras
from impasto.server.worker.diffusion.text_arguments import is_text_argument
from impasto.utils.schema import listed

import tiny
from loading import own_pipeline
from serving import data_url, png
from tiny import conditioned, controls, special
from video_client import VideoClient

VIDEOS, IMAGES, EDITS, AUDIO = "/v1/videos", "/v1/images/generations", "/v1/images/edits", "/v1/audio/generate"
FRAMES, OTHER = conditioned.frames(9), conditioned.frames(9, seed=1)
BASE = dict(prompt="a", size="32x32", fps=16)


@pytest.fixture(scope="module")
def model(tmp_path_factory, folder):
    @functools.cache
    def opened(name):
        path = folder(name) if name in (*tiny.CALLS, "demo") else conditioned.build(name, tmp_path_factory.mktemp(name))
        return open_model(dict(model_path=path, device="cpu"))

    return opened


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return conditioned.save_video(tmp_path_factory.mktemp("clip") / "clip.mov", FRAMES)


def alike(images, others):
    return np.array_equal(np.stack(images), np.stack(others))


def refused(*arguments, **body):
    with pytest.raises(ImpastoError) as caught:
        admitted(*arguments, **body)
    return str(caught.value)


def sent_by_sdk(extra_body, **fields):
    """Return the form that the SDK makes of a video's fields, as keywords for httpx."""
    seen = {}

    class Client(openai.OpenAI):
        def request(self, cast_to, options, **ignored):
            request = self._build_request(options)
            seen.update(content=request.read(), headers={"content-type": request.headers["content-type"]})

    with Client(api_key="none", base_url="http://localhost/v1") as client:
        VideoClient(client).create(**fields, **extra_body)
    return seen


def tensor_file(*shape):
    return safetensors.torch.save({"any": torch.ones(shape)})


def test_every_spelling_of_a_video(model, clip):
    data, url = clip.read_bytes(), url_of(clip)
    for body in (
        dict(data=BASE, files={"video": data}),
        dict(data=BASE, files={"input_reference": data}),
        dict(data=BASE, files={"diffusers_kwargs[video]": data}),
        dict(data=BASE, files=[("video[]", png(frame)) for frame in FRAMES]),
        dict(data=BASE | {"video_reference": json.dumps({"video_url": url})}),
        dict(json=BASE | {"video": url}),
        dict(json=BASE | {"input_reference": {"video_url": url}}),
        sent_by_sdk(prompt="a", size="32x32", extra_body={"video": {"video_url": url}, "fps": 16}),
    ):
        assert alike(admitted(model("wan-v2v"), VIDEOS, **body).arguments["video"], FRAMES)
    both = {"video": data, "input_reference": data}
    assert refused(model("wan-v2v"), VIDEOS, data=BASE, files=both).startswith("input_reference: is a video")
    both = {"video": data, "video_reference": data}
    assert refused(model("wan-v2v"), VIDEOS, data=BASE, files=both).startswith("video_reference: cannot be given")


def test_seconds_are_counted_at_the_rate_of_the_input_video(model, tmp_path):
    files = {"video": conditioned.save_video(tmp_path / "slow.mov", FRAMES, fps=5).read_bytes()}
    call = admitted(model("wan-v2v"), VIDEOS, data={"prompt": "a", "seconds": 1}, files=files)
    assert call.request.fps == 5 and alike(call.arguments["video"], FRAMES[:5])
    error = refused(model("wan-v2v"), VIDEOS, data={"prompt": "a", "seconds": 5}, files=files)
    assert error.startswith("seconds: comes to 25 frames, but video has only 9")


def test_an_animation_in_input_reference_is_still_an_image(model):
    FRAMES[0].save(file := io.BytesIO(), "PNG", save_all=True, append_images=FRAMES[1:])
    call = admitted(model("wan22-i2v"), VIDEOS, data=BASE, files={"input_reference": file.getvalue()})
    assert alike([call.arguments["image"]], FRAMES[:1])


def test_conditions_in_json_and_in_forms(model, clip):
    first, second = {"video": url_of(clip), "frame_index": 0}, {"image": data_url(OTHER[0]), "frame_index": 16}
    extras = {"conditions": [first, second]}
    files = {
        "diffusers_kwargs[conditions][1][image]": png(OTHER[0]),
        "diffusers_kwargs[conditions][0][video]": clip.read_bytes(),
    }
    indices = {"diffusers_kwargs[conditions][1][frame_index]": 16, "diffusers_kwargs[conditions][0][frame_index]": 0}
    text = json.dumps({"conditions": [{"frame_index": 0}, {"frame_index": 16}]})
    for body in (
        dict(json=BASE | {"diffusers_kwargs": extras}),
        dict(data=BASE | indices, files=files),
        dict(data=BASE | {"diffusers_kwargs": text}, files=files),
        dict(data=BASE | {"diffusers_kwargs": '{"conditions": [{}, {"image": null, "frame_index": 16}]}'}, files=files),
        sent_by_sdk(prompt="a", extra_body={"fps": 16, "diffusers_kwargs": json.dumps(extras)}),
        sent_by_sdk(prompt="a", extra_body={"fps": 16, "diffusers_kwargs": {"conditions": {"0": first, "1": second}}}),
    ):
        video, image = admitted(model("ltx-condition"), VIDEOS, **body).arguments["conditions"]
        assert alike(video.video, FRAMES) and alike([image.image], OTHER[:1])
        assert (video.frame_index, image.frame_index) == (0, 16)

    stills = [{"image": data_url(frame), "frame_index": 8 * n} for n, frame in enumerate(OTHER[:2])]
    body = sent_by_sdk(prompt="a", extra_body={"diffusers_kwargs": {"conditions": stills}})
    found = admitted(model("ltx-condition"), VIDEOS, **body).arguments["conditions"]
    assert alike([each.image for each in found], OTHER[:2]) and [each.frame_index for each in found] == [0, 8]
    for unlike in ([first, second], [{"video": url_of(clip)}, second]):  # the brackets lose which goes with which
        body = sent_by_sdk(prompt="a", extra_body={"diffusers_kwargs": {"conditions": unlike}})
        assert "number its items" in refused(model("ltx-condition"), VIDEOS, **body)
    twice = dict(data=BASE | indices | {"diffusers_kwargs": text}, files=files)
    assert "gives frame_index twice" in refused(model("ltx-condition"), VIDEOS, **twice)


def test_lists_keep_their_shape(model):
    def shape(value):
        return [shape(item) for item in value] if isinstance(value, list) else type(value).__name__

    image, name = png(tiny.GRADIENT), "diffusers_kwargs[negative_ip_adapter_image]"
    for parts, expected in (
        ([""], "Image"),
        (["[]"], ["Image"]),
        (["[][]"], [["Image"]]),
        (["[0][]", "[0][]", "[1][]"], [["Image", "Image"], ["Image"]]),
    ):
        files = [(name + brackets, image) for brackets in parts]
        call = admitted(model("demo"), IMAGES, data={"prompt": "a"}, files=files)
        assert shape(call.arguments["negative_ip_adapter_image"]) == expected


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_photos_from_phones(model, format):
    import pillow_heif

    file = io.BytesIO()
    if format == "HEIF":
        pillow_heif.from_pillow(tiny.GRADIENT).save(file, quality=95)
    else:
        tiny.GRADIENT.save(file, format, quality=95)
    image = admitted(model("demo"), EDITS, data={"prompt": "a"}, files={"image": file.getvalue()}).arguments["image"]
    assert np.abs(np.asarray(image, int) - np.asarray(tiny.GRADIENT)).max() < 8


def test_audio(model, tmp_path):
    samples = conditioned.save_sound(file := tmp_path / "tone.wav")
    for name in ("audio", "audio_reference"):
        call = admitted(model("stableaudio"), AUDIO, data={"input": "a"}, files={name: file.read_bytes()})
        assert np.array_equal(call.arguments["initial_audio_waveforms"][0], samples)
    body = dict(data={"input": "a", "audio_length": 0.2}, files={"audio": file.read_bytes()})
    assert refused(model("stableaudio"), AUDIO, {"max_audio_length": 0.3}, **body).startswith(
        "audio: is over the limit"
    )
    assert "is not audio" in refused(model("stableaudio"), AUDIO, data={"input": "a"}, files={"audio": png(FRAMES[0])})


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ({"max_frames": 8}, "8 frames"),
        ({"max_pixels": 1000}, "1,000 pixels"),
        ({"max_decoded_mb": 0.005}, "MB once decoded"),
    ],
)
def test_the_limits_hold_for_a_video_in_any_place(model, clip, limit, words):
    error = refused(
        model("wan-v2v"),
        VIDEOS,
        limit,
        data={"prompt": "a", "fps": 16, "size": "16x16"},
        files={"input_reference": clip.read_bytes()},
    )
    assert error.startswith("input_reference: ") and words in error
    body = {"prompt": "a", "fps": 16, "diffusers_kwargs": {"conditions": [{"video": url_of(clip)}]}}
    error = refused(model("ltx-condition"), VIDEOS, limit, json=body)
    assert "conditions" in error and words in error


def test_files_are_counted_at_any_depth(model):
    extras = {"conditions": [{"image": data_url(FRAMES[0])}] * 33}
    assert "32 files" in refused(model("ltx-condition"), VIDEOS, json=BASE | {"diffusers_kwargs": extras})


def test_no_text_is_opened_as_a_path(model, clip, tmp_path):
    FRAMES[0].save(image := tmp_path / "own.png")
    (tensor := tmp_path / "own.safetensors").write_bytes(tensor_file(1, 4))
    clip, image, tensor = map(str, (clip, image, tensor))
    for fields in (
        *({name: clip} for name in ("video", "video_reference", "input_reference", "mask", "audio")),
        *(
            {"video": value}
            for value in ([image], {"video_url": clip}, {"video_url": f"file://{clip}"}, {"video": clip})
        ),
        *({"diffusers_kwargs": {"video": value}} for value in (clip, [[image]], {"a": clip}, url_of(clip.encode()))),
        *(
            {"diffusers_kwargs": {"conditions": value}}
            for value in (clip, [clip], [{"video": clip}], {"video": [image]})
        ),
        *({"diffusers_kwargs": {name: tensor}} for name in ("latents", "prompt_embeds", "prompt_attention_mask")),
        {"diffusers_kwargs": {"conditions": [{"image": data_url(FRAMES[0]), "strength": image}]}},
        {"diffusers_kwargs": {"frame_index": data_url(FRAMES[0])}},
    ):
        error = refused(model("ltx-condition"), VIDEOS, json=BASE | fields)
        assert error.startswith(f"{next(iter(fields))}: "), error
        assert any(words in error for words in ("uploaded file", "as a path", "send it as a .safe", "is not an image"))


@pytest.mark.parametrize(
    ("pipeline", "extras", "words"),
    [
        ("BriaFibo2Pipeline", {"fonts": {"own": None}}, "takes no object"),  # it opens what a loop over fonts gives
        ("LTX2Pipeline", {"attention_kwargs": {"a": [{"own/file.png": 1}]}}, "is not a name"),
        ("LTX2Pipeline", {"prompt_enhancement_kwargs": {"custom_generate": "own"}}, "as a path"),
        ("LTX2Pipeline", {"prompt_enhancement_kwargs": {"trust_remote_code": True}}, "code be loaded"),
        ("HunyuanVideoPipeline", {"prompt_template": {"template": "{:>999999}"}}, "only a plain"),
        ("VisualClozePipeline", {"task_prompt": ["a", "b"]}, "one text"),
    ],
)
def test_extras_that_a_pipeline_would_open_or_expand(pipeline, extras, words):
    with pytest.raises(ImpastoError, match=words):
        check_client_extras(extras, signature_of(getattr(D, pipeline)))


def test_objects_that_are_taken_and_their_limits(model):
    check_client_extras({"prompt_template": {"template": "<a>{}"}}, signature_of(D.HunyuanVideoPipeline))
    body = {"prompt": "a", "diffusers_kwargs": {"prompt_enhancement_kwargs": (settings := {"max_new_tokens": 512})}}
    assert admitted(model("ltx2"), VIDEOS, json=body).arguments["prompt_enhancement_kwargs"] == settings
    settings["max_new_tokens"] = 10**6
    assert "max_new_tokens is over the limit" in refused(model("ltx2"), VIDEOS, json=body)


def test_a_batch_of_images_is_held_to_the_limit_on_outputs(tmp_path):
    depth, limit = open_model(dict(model_path=special.build("depth", tmp_path), device="cpu")), {"max_outputs": 2}
    file = ("image[]", png(tiny.GRADIENT))
    assert len(admitted(depth, EDITS, limit, files=[file] * 2).arguments["image"]) == 2
    assert refused(depth, EDITS, limit, files=[file] * 3).startswith("image: 3 outputs")
    assert "4 outputs" in refused(depth, EDITS, limit, data={"n": 2}, files=[file] * 2)
    assert "ensemble_size" in refused(depth, EDITS, limit, data={"diffusers_kwargs[ensemble_size]": 3}, files=[file])


def test_an_upscalers_output_is_held_to_the_limit_on_pixels(folder, tmp_path):
    parts = own_pipeline(folder("sd"))  # the upscaler changes its VAE's scaling factor
    unet = D.UNet2DConditionModel.from_config(parts.unet.config, in_channels=7)
    pipe = D.StableDiffusionUpscalePipeline(
        parts.vae, parts.text_encoder, parts.tokenizer, unet, D.DDPMScheduler(), parts.scheduler
    )
    pipe.save_pretrained(tmp_path)
    pixels = np.prod(pipe("a", tiny.GRADIENT, num_inference_steps=1).images[0].size).item()
    upscaler, body = open_model(dict(model_path=tmp_path, device="cpu")), dict(data={"prompt": "a"})
    body["files"] = {"image": png(tiny.GRADIENT)}
    assert admitted(upscaler, EDITS, {"max_pixels": pixels}, **body).arguments["image"]
    assert "once upscaled" in refused(upscaler, EDITS, {"max_pixels": pixels - 1}, **body)


@pytest.mark.parametrize("size", [{"size": "512x512"}, {"diffusers_kwargs": '{"width": 512, "height": 512}'}])
def test_a_size_is_refused_before_an_image_is_brought_to_it(model, size, monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("the image was resized"))
    body = dict(data={"prompt": "a"} | size, files={"image": png(tiny.GRADIENT)})
    assert "262,144 pixels" in refused(model("sd"), EDITS, {"max_pixels": 128 * 128}, **body)


def test_latents_in_place_of_an_image(model):
    def body(*shape):
        return dict(data={"prompt": "a"}, files={"diffusers_kwargs[image]": tensor_file(*shape)})

    limits = {"max_pixels": 128 * 128, "max_outputs": 2}
    call = admitted(model("sd"), IMAGES, limits, **body(1, 4, 16, 16))
    assert call.signature.name == "StableDiffusionImg2ImgPipeline"
    assert torch.equal(call.arguments["image"], torch.ones(1, 4, 16, 16))
    for shape, words in (((1, 4, 16, 17), "pixels"), ((3, 4, 8, 8), "3 outputs"), ((1, 3, 8, 8), "only if")):
        assert words in refused(model("sd"), IMAGES, limits, **body(*shape))


@pytest.mark.parametrize("name", ["prompt_2", "video_prompt", "lyrics", "task_type", "gligen_phrases", "audio_codes"])
def test_names_of_text(name):
    assert is_text_argument(name)


@pytest.mark.parametrize(
    "name", ["text_images", "prompt_embeds", "prompt_audio", "context_video", "reference", "context"]
)
def test_names_that_may_be_of_files(name):
    assert not is_text_argument(name)


def test_a_prompt_may_be_a_url(model):
    body = {"prompt": "a", "diffusers_kwargs": {"prompt_2": "http://localhost/a"}}
    assert admitted(model("demo"), IMAGES, json=body).arguments["prompt_2"] == "http://localhost/a"


@pytest.mark.parametrize(
    ("family", "name", "largest", "too_large", "words"),
    [
        ("sd", "latents", (1, 4, 16, 16), (1, 4, 16, 17), "pixels"),
        ("sd", "latents", (2, 4, 8, 8), (3, 4, 8, 8), "3 outputs"),
        ("sd", "prompt_embeds", (2, 77, 32), (3, 77, 32), "3 outputs"),
        ("sd", "prompt_embeds", (1, 2048, 32), (1, 2049, 32), "tokens"),
        ("flux", "latents", (1, 64, 16), (1, 65, 16), "pixels"),
        ("wan21", "latents", (1, 4, 3, 16, 16), (1, 4, 4, 16, 16), "13 frames"),
    ],
)
def test_a_tensor_is_held_to_the_limits(model, family, name, largest, too_large, words):
    limits, route = {"max_pixels": 128 * 128, "max_outputs": 2, "max_frames": 9}, IMAGES
    data = {"size": "64x64"} | ({} if name == "prompt_embeds" else {"prompt": "a"})
    if family == "wan21":
        route, data = VIDEOS, data | {"num_frames": 5}
    fits, over = (dict(data=data, files={f"diffusers_kwargs[{name}]": tensor_file(*s)}) for s in (largest, too_large))
    assert torch.equal(admitted(model(family), route, limits, **fits).arguments[name], torch.ones(largest))
    assert words in refused(model(family), route, limits, **over)


def test_tensors_that_cannot_be_measured_are_refused(model):
    file = tensor_file(1, 4, 64)
    body = dict(data={"input": "a"}, files={"diffusers_kwargs[latents]": file})
    assert "do not say what size" in refused(model("stableaudio"), AUDIO, **body)
    assert "takes no tensor" in refused(model("wan-v2v"), VIDEOS, data=BASE, files={"diffusers_kwargs[video]": file})
    assert refused(model("wan-v2v"), VIDEOS, data=BASE, files={"video": file}).startswith("video: is not")


def test_the_card_lists_media(model):
    def media(name):
        return card_of(model(name).checkpoint, {})["media"]

    assert media("wan-v2v")["video"] == {"kind": "video", "required": True}
    assert media("wan22-i2v")["input_reference"] == {"kind": "image", "required": True}
    assert media("wan-vace")["mask"] == {"kind": "mask", "required": False}
    assert media("wan-vace")["diffusers_kwargs[reference_images]"]["kind"] == "image"
    assert media("ltx-condition")["diffusers_kwargs[conditions]"]["kind"] == "condition"
    assert "audio" in media("stableaudio") and "video" not in media("sd")
    assert not any(each["required"] for each in media("sd").values())


def test_control_and_style_images(folder, tmp_path):
    attached = dict(
        controlnet_path=controls.save_controlnet("sd", tmp_path / "net"),
        ip_adapter_path=controls.save_ip_adapter("sd", tmp_path),
    )
    processor = open_model(dict(model_path=folder("sd"), device="cpu", **attached))
    card = card_of(processor.checkpoint, {})
    assert card["media"]["control_image"] == card["media"]["ip_adapter_image"] == {"kind": "image", "required": False}
    assert card["fields"]["ip_adapter_scale"] == 1
    assert "controlnet_conditioning_scale" not in card["fields"] | card["input_fields"]["image"]
    assert card["input_fields"]["control_image"]["controlnet_conditioning_scale"] == 1
    assert "ddim" in card["schedulers"] and not card["takes_flow_shift"]
    data = {"prompt": "a", "controlnet_conditioning_scale": 0.5, "ip_adapter_scale[]": 0.25}
    files = {"control_image": png(controls.EDGES), "ip_adapter_image": png(OTHER[0])}
    for route, more, name in ((IMAGES, {}, "image"), (EDITS, {"image": png(tiny.GRADIENT)}, "control_image")):
        call = admitted(processor, route, data=data, files=files | more)
        assert alike(listed(call.arguments[name]), [controls.EDGES])
        assert alike(listed(call.arguments["ip_adapter_image"]), OTHER[:1])
        assert listed(call.arguments["controlnet_conditioning_scale"]) == [0.5]
        assert call.request.ip_adapter_scale == [0.25]
