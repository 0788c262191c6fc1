"""Videos, sounds, tensors and condition objects from files, compared with stock diffusers on the decoded values."""

import functools
import json
from fractions import Fraction

import av
import diffusers as D
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from PIL import Image
from safetensors.torch import save_file

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.graph.builtin.diffusion.stages import request_to_payload
from impasto.media.budget import Budget
from impasto.models.sampling.layouts import in_layout
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.run_arguments import run_arguments
from impasto.models.sampling.signature import signature_of
from impasto.tune.store import row_key

import tiny
from helpers import arrays, same, stock, stock_pipeline
from tiny import conditioned
from tiny.conditioned import CALLS, frames, save_sound, save_video

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CLIP = frames(11)
MASK = Image.new("L", (32, 32))
MASK.paste(255, (0, 0, 16, 32))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: conditioned.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def run(model):
    """Generate with a model's usual call and these changes."""
    engines = {}

    def generate(name, **changes):
        if name not in engines:
            engines[name] = Engine.from_pretrained(model(name), device="cpu")
        extras = CALLS[name] | changes.pop("diffusers_kwargs", {})
        return engines[name].generate(seed=1, diffusers_kwargs=extras, **changes)

    yield generate
    for engine in engines.values():
        engine.close()


@pytest.fixture(scope="module")
def expected(model):
    load = functools.cache(lambda name: stock_pipeline(model(name)))
    return lambda name, **changes: stock(load(name), 1, **CALLS[name] | changes)


@pytest.fixture(scope="module")
def admit(model):
    """Resolve a model's usual call with these changes, which loads no weights."""
    processor = functools.cache(lambda name: open_model(dict(model_path=str(model(name)), device="cpu")))

    def resolve(name, diffusers_kwargs=(), **changes):
        extras = {key: value for key, value in CALLS[name].items() if key not in changes} | dict(diffusers_kwargs)
        return processor(name).admit(changes | dict(diffusers_kwargs=extras))

    return resolve


@pytest.fixture
def clip(tmp_path):
    return save_video(tmp_path / "clip.mov", CLIP, fps=12)


def test_video_to_video_plays_at_the_inputs_rate(run, expected, clip):
    result = run("wan-v2v", video_path=clip)
    assert same(arrays(result), expected("wan-v2v", video=CLIP))
    assert (result.fps, result.request.num_frames) == (12, 9)
    assert result.warnings == ["video_path: the model made 9 frames from its 11, as it makes only some lengths"]


def test_a_still_mask_covers_every_frame_of_a_clip_that_is_cut_to_the_frame_rule(run, expected, clip):
    result = run("wan-vace", video_path=clip, mask_path=MASK)
    assert same(arrays(result), expected("wan-vace", video=CLIP[:9], mask=[MASK] * 9, num_frames=9))
    assert result.warnings == [
        "video_path: only its first 9 frames are used, as the model takes a multiple of 4, plus 1"
    ]


@pytest.mark.parametrize(
    ("shape", "asked", "size"),
    [((75, 135), dict(width=48), (48, 80)), ((16, 24), dict(width=32, height=48), (32, 48))],
)
def test_a_control_video_is_brought_to_the_outputs_size(shape, asked, size, model, expected):
    """Stock keeps such a video at another size, and its tokens then control the wrong places."""
    video, call = (
        frames(5, shape),
        {key: CALLS["wan-vace"][key] for key in CALLS["wan-vace"].keys() - {"width", "height"}},
    )
    with Engine.from_pretrained(model("wan-vace"), device="cpu") as engine:
        result = engine.generate(seed=1, video_path=video, mask_path=MASK, diffusers_kwargs=call, **asked)
    video = [frame.resize(size, Image.Resampling.LANCZOS) for frame in video]
    reference = expected("wan-vace", video=video, mask=[MASK] * 5, num_frames=5, width=size[0], height=size[1])
    assert same(arrays(result), reference)


def test_a_pipeline_that_takes_only_tensors_gets_one(run, expected, tmp_path):
    video = torch.from_numpy(np.stack(CLIP[:5])).permute(0, 3, 1, 2)[None].contiguous() / 255
    result = run("anyflow", video_path=save_video(tmp_path / "clip.mov", CLIP[:5]))
    assert same(arrays(result), expected("anyflow", video=video))


def test_conditions_are_made_from_their_fields(run, expected, tmp_path):
    CLIP[10].save(last := tmp_path / "last.png")
    start = save_video(tmp_path / "start.mov", CLIP[:9], fps=25)
    given = [dict(video=str(start)), dict(image=last.read_bytes(), frame_index=16, strength=0.5)]
    made = [LTXVideoCondition(video=CLIP[:9]), LTXVideoCondition(image=CLIP[10], frame_index=16, strength=0.5)]
    reference = expected("ltx-condition", conditions=made)
    assert same(arrays(run("ltx-condition", diffusers_kwargs=dict(conditions=given))), reference)
    assert same(arrays(run("ltx-condition", diffusers_kwargs=dict(conditions=made))), reference)
    assert same(arrays(run("ltx-condition", video_path=start)), expected("ltx-condition", conditions=made[0]))


def test_lists_of_fields_are_conditions_too(run, expected):
    lists = dict(frame_index=[0, 16], strength=[1.0, 0.5])
    last = LTXVideoCondition(image=CLIP[10], frame_index=16, strength=0.5)
    result = run("ltx-condition", image_path=[CLIP[0], CLIP[10]], diffusers_kwargs=lists)
    assert same(arrays(result), expected("ltx-condition", conditions=[LTXVideoCondition(CLIP[0]), last]))
    assert result.request.strength is None  # or its record would give it twice
    mixed = run("ltx-condition", diffusers_kwargs=dict(lists, image=[None, CLIP[10]], video=[CLIP[:9], None]))
    assert same(arrays(mixed), expected("ltx-condition", conditions=[LTXVideoCondition(video=CLIP[:9]), last]))


def test_video_path_joins_the_conditions_where_there_is_no_other_way(run, expected, tmp_path):
    CLIP[10].save(last := tmp_path / "last.png")
    start = save_video(tmp_path / "start.mov", CLIP[:9], fps=24)
    result = run("ltx2-condition", video_path=start, diffusers_kwargs=dict(conditions=dict(frames=last, index=-1)))
    made = [LTX2VideoCondition(CLIP[:9]), LTX2VideoCondition(CLIP[10], index=-1)]
    assert same(arrays(result), expected("ltx2-condition", conditions=made))


def test_a_sound_goes_in_with_its_rate(run, expected, tmp_path):
    waveform = torch.from_numpy(save_sound(file := tmp_path / "tone.wav"))[None]
    reference = expected("stableaudio", initial_audio_waveforms=waveform, initial_audio_sampling_rate=8000)
    assert same(arrays(run("stableaudio", audio_path=file)), reference)
    assert not same(arrays(run("stableaudio")), reference)


@pytest.mark.parametrize("task", ["AudioToAudio", "Inpaint"])
def test_an_edit_of_a_sound_is_as_long_as_its_input(task, run, model, tmp_path):
    audio = torch.from_numpy(save_sound(file := tmp_path / "tone.wav", seconds=0.512))[None]
    masks = {"mask": (torch.arange(16) < 8).float()[None, None]} if task == "Inpaint" else {}
    save_file(masks, mask := tmp_path / "mask.safetensors")
    result = run("stableaudio3", audio_path=file, mask_path=mask if masks else None)
    pipe = stock_pipeline(model("stableaudio3"), getattr(D, f"StableAudio3{task}Pipeline"))
    call = dict(CALLS["stableaudio3"], audio=audio, duration=0.512, output_type="np", **masks)
    assert same(arrays(result), pipe(generator=torch.Generator().manual_seed(1), **call).audios)
    assert result.audio[0].shape == (2, 4096)


def test_a_source_sound_sets_the_duration_that_the_model_is_told(tmp_path):
    """ACE-Step makes as much as its source has, and puts its default of a minute in the prompt."""
    (tmp_path / "vae").mkdir()
    D.AutoencoderOobleck(encoder_hidden_size=4, decoder_channels=2, sampling_rate=8000).save_pretrained(
        tmp_path / "vae"
    )
    index = dict(_class_name="AceStepPipeline", vae=["diffusers", "AutoencoderOobleck"])
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    samples = save_sound(file := tmp_path / "song.wav")
    call = open_model(dict(model_path=str(tmp_path), device="cpu")).admit(dict(prompt="a piano", audio_path=file))
    assert np.array_equal(call.arguments["src_audio"], samples)
    assert call.arguments["audio_duration"] == call.request.audio_length == 0.5


def test_a_sound_is_resampled_to_the_models_rate_and_channels(admit, tmp_path):
    save_sound(file := tmp_path / "tone.wav", rate=16000, channels=1)
    call = admit("stableaudio", audio_path=file)
    waveform = call.arguments["initial_audio_waveforms"]
    assert (waveform.shape, call.arguments["initial_audio_sampling_rate"]) == ((1, 2, 4000), 8000)
    assert np.abs(np.fft.rfft(waveform[0, 0])).argmax() * 2 == 220
    given = run_arguments(call, torch.device("meta"), torch.float32, torch.float16)["initial_audio_waveforms"]
    assert (given.device.type, given.dtype) == ("meta", torch.float16)


def test_a_mask_video_and_a_reference_image(run, expected, clip, tmp_path):
    masks = [MASK.rotate(90 * n) for n in range(11)]
    CLIP[10].save(reference := tmp_path / "reference.png")
    files = dict(video_path=clip, mask_path=save_video(tmp_path / "mask.mov", masks, fps=12))
    result = run("wan-vace", num_frames=5, diffusers_kwargs=dict(reference_images=reference), **files)
    call = dict(video=CLIP[:5], mask=masks[:5], reference_images=CLIP[10], num_frames=5)
    assert same(arrays(result), expected("wan-vace", **call))
    assert [warning.partition(":")[0] for warning in result.warnings] == ["video_path", "mask_path"]


def test_a_results_frames_are_the_next_requests_video(run, expected):
    first = run("wan-v2v", video_path=CLIP[:5]).frames[0]
    assert same(arrays(run("wan-v2v", video_path=first)), expected("wan-v2v", video=[*map(Image.fromarray, first)]))


def test_latents_come_from_a_tensor_file(run, expected, tmp_path):
    latents = torch.randn(1, 4, 3, 4, 4)
    save_file({"latents": latents}, file := tmp_path / "noise.safetensors")
    result = run("anyflow", diffusers_kwargs=dict(latents=str(file)))
    assert same(arrays(result), expected("anyflow", latents=latents.clone()))


def test_a_tensor_in_image_path_is_untouched(engine, folder):
    image = torch.rand(1, 3, 64, 64)
    result = engine("sdxl").generate(seed=1, image_path=image, strength=0.5, **tiny.BASE)
    pipe = stock_pipeline(folder("sdxl"), D.StableDiffusionXLImg2ImgPipeline)
    assert same(arrays(result), stock(pipe, 1, image=image, strength=0.5, **tiny.BASE))


def test_a_run_may_write_into_its_tensors(admit):
    video = torch.ones(1, 9, 3, 32, 32)
    call = admit("ltx2-condition", diffusers_kwargs=dict(conditions=[LTX2VideoCondition(video)], latents=video))
    given = run_arguments(call, torch.device("cpu"), torch.float32, torch.float32)
    given["conditions"][0].frames.zero_(), given["latents"].zero_()
    assert video.all()


@pytest.mark.parametrize(
    ("name", "changes", "kept", "fps", "warning"),
    [
        ("wan-v2v", dict(num_frames=5), [0, 1, 2, 3, 4], 12, "only its first 5 frames are used, as num_frames is 5"),
        ("wan-vace", dict(num_frames=7), [0, 1, 2, 3, 4], 12, "as num_frames is 7 and the model takes a multiple of 4"),
        ("wan-v2v", dict(fps=4, num_frames=3), [0, 3, 6], 4, "only its first 3 frames"),
        ("anyflow", dict(num_frames=5), None, 12, "its 11 frames are more than num_frames, 5"),
        ("ltx-condition", dict(fps=12), None, 12, "only its first 9 frames are used"),
        ("ltx-condition", {}, None, 25, "its 12 frames a second were resampled to the output's 25"),
    ],
)
def test_a_videos_length_and_rate(name, changes, kept, fps, warning, admit, clip):
    call = admit(name, video_path=clip, **changes)
    assert call.request.fps == fps and warning in call.warnings[0]
    if kept:
        assert np.array_equal(np.stack(call.arguments["video"]), np.stack(CLIP)[kept])
        assert call.request.num_frames == len(kept)


def test_a_recorded_rate_gives_the_same_frames_again(admit, tmp_path):
    first = admit("wan-v2v", video_path=save_video(tmp_path / "ntsc.mov", CLIP, fps=Fraction(30000, 1001)))
    again = admit("wan-v2v", **{f: getattr(first.request, f) for f in ("video_path", "fps", "num_frames")})
    assert first.request.fps == pytest.approx(29.97, abs=0.001) and not again.warnings
    assert np.array_equal(np.stack(again.arguments["video"]), np.stack(CLIP))


def test_a_long_clip_is_cut_to_the_models_default_length(admit):
    call = admit("wan-vace", video_path=CLIP * 8)
    assert len(call.arguments["video"]) == call.arguments["num_frames"] == 81
    assert call.warnings == ["video_path: only its first 81 frames are used, as num_frames is 81 by default"]


def test_a_list_of_image_files_is_one_video(admit, tmp_path):
    files = [tmp_path / f"{n}.png" for n in range(5)]
    for frame, file in zip(CLIP, files, strict=False):
        frame.save(file)
    assert np.array_equal(np.stack(admit("wan-v2v", video_path=files).arguments["video"]), np.stack(CLIP[:5]))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wan-v2v", dict(mask_path=MASK, video_path=CLIP), "mask_path: .* does not take it"),
        ("wan-v2v", dict(audio_path=b"sound"), "audio_path: .* does not take it"),
        ("wan-v2v", dict(video_path=5), "video_path: should be a path"),
        ("wan-v2v", dict(video_path=[]), "video_path: is an empty list"),
        ("wan-v2v", {}, "video_path: is required by WanVideoToVideoPipeline"),
        ("wan-vace", dict(mask_path=MASK), "mask_path: needs an image or a video"),
        ("wan-vace", dict(video_path=CLIP, num_frames=13), "num_frames: is 13, but video_path has only 11 frames"),
        ("wan-vace", dict(video_path=CLIP, mask_path=[MASK] * 3), "mask_path: has 3 frames, and the video has 9"),
        ("ltx-condition", dict(video_path=CLIP, image_path=MASK), "ignores video beside image"),
        ("ltx-condition", dict(image_path=CLIP[:2]), "needs frame_index, with a frame for each of the 2"),
        ("ltx-condition", dict(diffusers_kwargs=dict(video=[CLIP, CLIP])), "needs frame_index"),
        ("ltx-condition", dict(image_path=MASK, diffusers_kwargs=dict(strength=[1, 1])), "strength: is a list of 2"),
        ("wan-v2v", dict(video_path=CLIP, diffusers_kwargs=dict(strength=[1])), "strength: should be one number"),
    ],
)
def test_bad_inputs_are_refused_before_weights_load(name, changes, message, admit):
    with pytest.raises(RequestError, match=message):
        admit(name, **changes)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (dict(frames=MASK, idnex=1), "conditions: has no field idnex; did you mean index"),
        (dict(index=1), "conditions: a LTX2VideoCondition needs frames"),
        (dict(frames=MASK, index="last"), "conditions.index: should be a valid integer"),
        (dict(frames="absent.mp4"), "conditions.frames: .*absent.mp4"),
        (3, "conditions: should be a file or an object of fields"),
    ],
)
def test_a_bad_condition_is_refused_by_name(condition, message, admit):
    with pytest.raises(RequestError, match=message):
        admit("ltx2-condition", diffusers_kwargs=dict(conditions=[condition]))


def test_a_reference_takes_its_class_and_its_rates_from_its_file(folder, clip, tmp_path):
    samples = save_sound(sound := tmp_path / "voice.wav", rate=16000)
    processor = open_model(dict(model_path=str(folder("minimax-h3")), device="cpu"))
    call = processor.admit(dict(prompt="a", audio_path=sound, diffusers_kwargs=dict(references=[CLIP[0], clip])))
    audio, image, video = call.arguments["references"]
    both = processor.admit(dict(prompt="a", audio_path=sound, video_path=clip)).arguments["references"]
    assert [reference.kind for reference in both] == ["video", "audio"]
    assert (audio.kind, image.kind, video.kind) == ("audio", "image", "video")
    assert np.array_equal(audio.audio, samples) and audio.sample_rate == 16000
    assert (len(video.frames), video.fps, video.audio) == (11, 12, None)


@pytest.mark.parametrize(
    ("pipeline", "name", "value", "shape"),
    [
        (D.EasyAnimateInpaintPipeline, "video", CLIP[:5], (1, 3, 5, 32, 32)),
        (D.EasyAnimateInpaintPipeline, "mask_video", [MASK] * 5, (1, 1, 5, 32, 32)),
        (D.EasyAnimateControlPipeline, "ref_image", CLIP[0], (1, 3, 1, 32, 32)),
        (D.KandinskyV22ControlnetPipeline, "hint", CLIP[0], (1, 3, 48, 64)),
        (D.StableDiffusionDepth2ImgPipeline, "depth_map", MASK, (1, 32, 32)),
    ],
)
def test_the_layout_of_a_tensor(pipeline, name, value, shape):
    tensor = in_layout(value, media_arguments(signature_of(pipeline))[name], (64, 48))
    assert (tensor.shape, tensor.min(), tensor.max()) == (shape, 0, 1)


@pytest.mark.parametrize(("name", "side"), [("wan-vace", 64), ("anyflow", 32)])
def test_resized_frames_and_tensors_count_as_decoded_bytes(name, side, admit):
    with Budget(max_bytes=5 * 64 * 32 * 4).applied(), pytest.raises(RequestError, match="over the limit"):
        admit(name, video_path=CLIP[:5], height=side, width=side)


def test_the_paths_in_a_condition_are_told_from_its_text():
    action = media_arguments(signature_of(D.Cosmos3OmniPipeline))["action"]
    value = dict(mode="policy", image="a.png", video=[["b.png"]], raw_actions="c.npy")
    assert list(action.paths(value)) == ["a.png", "b.png", "c.npy"]


def test_a_graphs_next_process_gets_the_files_contents(admit, clip):
    call = admit("ltx-condition", diffusers_kwargs=dict(conditions=[dict(video=clip), LTXVideoCondition(CLIP[0])]))
    payload, contents = request_to_payload(call), clip.read_bytes()
    clip.unlink()
    assert payload["diffusers_kwargs"]["conditions"][0] == dict(video=contents)
    assert row_key(admit("ltx-condition", **payload)) == row_key(admit("ltx-condition", **payload))
    assert np.array_equal(admit("ltx-condition", **payload).arguments["conditions"][1].image, CLIP[0])


def test_tuning_tells_conditions_apart_by_their_contents(admit):
    first, second = (admit("ltx2-condition", video_path=frames(9, seed=seed)) for seed in (0, 1))
    assert row_key(first) == row_key(admit("ltx2-condition", video_path=frames(9))) != row_key(second)


def test_the_command_takes_files_and_its_output_makes_itself_again(cli, model, clip, run, tmp_path):
    MASK.save("mask.png"), CLIP[10].save("cat.png")
    inputs = ("--video-path", clip.name, "--mask-path", "mask.png", "--media", "reference_images=cat.png")
    call = ("--seed", 1, "--diffusers-kwargs", json.dumps(CALLS["wan-vace"]), *inputs)
    first = cli("generate", model("wan-vace"), *call, "--output-file-path", "first.mp4")
    assert first.status == 0 and "only its first 9 frames" in first.err, first.err
    assert cli("generate", "--config", "first.mp4", "--output-file-path", "again.mp4").status == 0
    other = ("--media", "reference_images=mask.png", "--output-file-path", "other.mp4")
    assert cli("generate", "--config", "first.mp4", *other).status == 0
    result = run("wan-vace", video_path=clip, mask_path=MASK, diffusers_kwargs=dict(reference_images=CLIP[10]))
    result.save("python.mp4")

    def pixels(name):
        with av.open(f"{name}.mp4") as video:
            assert video.streams.video[0].average_rate == 12
            return np.stack([frame.to_ndarray() for frame in video.decode(video=0)])

    assert np.array_equal(pixels("first"), pixels("again")) and np.array_equal(pixels("first"), pixels("python"))
    assert not np.array_equal(pixels("first"), pixels("other"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--media", "cat.png"], "should be NAME=FILE"),
        (["--media", "a=b.png", "--diffusers-kwargs", '{"a": 1}'], "a is given twice"),
    ],
)
def test_a_bad_media_flag(words, message, cli):
    run = cli("generate", "demo", *words)
    assert run.status == 2 and message in run.err


def test_info_lists_the_media_arguments(cli, model):
    lines = [" ".join(line.split()) for line in cli("info", model("ltx-condition")).out.splitlines()]
    assert {"--video-path video", "conditions condition {image, video, frame_index, strength}"} <= set(lines)


@pytest.mark.parametrize(
    ("name", "media"),
    [
        ("wan-v2v", {"video": CLIP[:9]}),
        ("wan-vace", {"video": CLIP[:9]}),
        ("stableaudio", {"initial_audio_waveforms": torch.ones(1, 2, 400) / 4}),
    ],
)
def test_a_video_or_a_sound_that_is_given_when_loading_is_every_requests(name, media, model):
    call = CALLS[name] | {"wan-v2v": {"strength": 0.8}, "wan-vace": {"num_frames": 9}}.get(name, {})
    pipe = stock_pipeline(model(name))
    if name == "stableaudio":
        media = media | {"initial_audio_sampling_rate": pipe.vae.config.sampling_rate}
    with Engine.from_pretrained(model(name), device="cpu", diffusers_kwargs=media) as engine:
        assert same(arrays(engine.generate(seed=1, diffusers_kwargs=call)), stock(pipe, 1, **call, **media))
