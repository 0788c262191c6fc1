"""`--tiny-decoder`. The expected outputs are those of stock pipelines whose VAE was replaced as the makers advise."""

import json
import shutil
from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny_decoders import as_diffusers, run_taehv, run_taesd, taehv, taesd, write, write_real_size

from impasto import Engine, GenerationError, Preview, RequestError
from impasto.accelerators.forecast.plan import Plan
from impasto.compilation import compiler, denoiser
from impasto.engine.open_model import open_model
from impasto.media.record import PNG_KEY
from impasto.models.memory.activations import PeakMemory
from impasto.models.tiny_decoder.file import TinyDecoderFile
from impasto.request import NOT_STORED
from impasto.server.worker.diffusion.card import card_of

import tiny
from helpers import GENERATE, PROMPT, QUICK, arrays, close, error_line, psnr, same, stock
from loading import counting_build, load, made, own_pipeline
from serving import Server, image_of

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

NARROW = dict(channels=4, widths=(12, 8, 8, 4))
MEAN, STD = [0.5, -1.0, 0.2, 2.0], [2.0, 0.5, 3.0, 1.5]


def with_statistics(source, target):
    """Copy a model, and give its VAE statistics that are far from neutral, in whichever form it keeps them."""
    shutil.copytree(source, target)
    config = json.loads((target / "vae/config.json").read_text())
    vae = getattr(diffusers, config["_class_name"]).from_pretrained(source / "vae")
    if hasattr(vae, "bn"):
        vae.bn.running_mean, vae.bn.running_var = torch.linspace(-1, 2, 16), torch.linspace(4, 0.5, 16)
    elif "latents_mean" in vae._buffers:
        vae.latents_mean, vae.latents_std = torch.tensor(MEAN), torch.tensor(STD)
    elif config.get("latents_mean"):
        vae.register_to_config(latents_mean=MEAN, latents_std=STD)
    if "scaling_factor" in config:
        vae.register_to_config(scaling_factor=0.4, **({"shift_factor": 0.7} if config.get("shift_factor") == 0 else {}))
    vae.save_pretrained(target / "vae")
    return target


def stock_with(path, family, decode):
    """Run stock diffusers with `decode`, which gives [0, 1], in place of the VAE's."""
    modular = family in tiny.MODULAR_CALLS
    pipe = tiny.load_modular(path) if modular else own_pipeline(path)
    pipe.vae.register_to_config(scaling_factor=1.0)
    if family == "minimax-h3":
        mean, std = (torch.tensor(values).view(3, 1, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    else:
        mean = std = 0.5
    pipe.vae.decode = lambda latents, *args, **kwargs: ((decode(latents) - mean) / std,)
    if not modular:
        return stock(pipe, 1, **tiny.CALLS[family])
    state = pipe(generator=torch.Generator().manual_seed(1), output_type="pil", **tiny.MODULAR_CALLS[family])
    return [np.asarray(state.get(name)[0]) for name in ("images", "videos", "audio") if state.get(name) is not None]


def video_decode(state, kept, activation=F.relu):
    return lambda latents: run_taehv(state, latents[0].transpose(0, 1), activation)[kept].transpose(0, 1)[None]


@pytest.fixture(scope="module")
def demo_decoder(tmp_path_factory):
    return write(taesd(8, width=8, levels=2), tmp_path_factory.mktemp("tiny") / "decoder.pth")


@pytest.fixture(scope="module")
def with_decoder(demo_decoder):
    with load("demo", tiny_decoder=demo_decoder) as engine:
        yield engine


@pytest.mark.parametrize("family", ["flux", "sd"])
def test_equals_stock_with_diffusers_own_tiny_vae(family, folder, tmp_path):
    widths = dict(encoder_block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4)
    vae = diffusers.AutoencoderTiny(**widths, act_fn="silu" if family == "sd" else "relu")
    state = as_diffusers(taesd(4, width=8))
    vae.decoder.load_state_dict({key.removeprefix("decoder."): tensor for key, tensor in state.items()})
    vae.save_pretrained(tmp_path / "tiny")
    model = with_statistics(folder(family), tmp_path / "model")
    expected = stock(own_pipeline(model, vae=vae), 1, **tiny.CALLS[family])
    with load(model, tiny_decoder=tmp_path / "tiny") as engine:
        assert close(made(engine, family, use_tiny_decoder=True), expected) and expected[0].std() > 5


def test_batch_norm_over_patches(folder, tmp_path):
    state = taesd(4, width=8, pooled=True)
    file = write(as_diffusers(state), tmp_path / "taef2.safetensors")
    expected = stock_with(folder("flux2klein"), "flux2klein", lambda latents: run_taesd(state, latents))
    with load(with_statistics(folder("flux2klein"), tmp_path / "model"), tiny_decoder=file) as engine:
        assert close(made(engine, "flux2klein", use_tiny_decoder=True), expected)


# MiniMax-H3 makes 124 frames from 37 latent frames: 17 from every five.
H3_FRAMES = [frame for frame in range(4 * 37) if frame % 20 >= 3]


@pytest.mark.parametrize(
    ("family", "shape", "kept"),
    [
        ("wan21", {}, slice(3, None)),
        ("qwenimage", {}, slice(3, None)),
        ("hunyuanvideo15", dict(patch=2), slice(3, None)),
        ("ltx2", dict(patch=4, strides=(2, 2, 2)), slice(7, None)),
        pytest.param("minimax-h3", dict(patch=2), H3_FRAMES, marks=pytest.mark.long),
    ],
)
def test_video_decoders(family, shape, kept, folder, engine, tmp_path):
    state = taehv(**NARROW, **shape)
    file = write(state | {"encoder.0.weight": torch.zeros(1)}, tmp_path / "decoder.safetensors")
    expected = stock_with(folder(family), family, video_decode(state, kept))
    with load(with_statistics(folder(family), tmp_path / "model"), tiny_decoder=file) as ours:
        assert close(made(ours, family, use_tiny_decoder=True), expected) and expected[0].std() > 5
    assert expected[0].shape == made(engine(family), family)[0].shape


def test_conventions_that_follow_from_the_name(folder, tmp_path):
    model, state = with_statistics(folder("wan21"), tmp_path / "model"), taehv(**NARROW)
    # The first takes the VAE's latents, so its reference is the model that has the statistics.
    cases = [("lighttaew2_2", model, F.relu), ("lighttaehy1_5", folder("wan21"), torch.nn.LeakyReLU(0.2))]
    for name, reference, activation in cases:
        expected = stock_with(reference, "wan21", video_decode(state, slice(3, None), activation))
        with load(model, tiny_decoder=write(state, tmp_path / f"{name}.pth")) as engine:
            assert close(made(engine, "wan21", use_tiny_decoder=True), expected)


def test_layouts(with_decoder, tmp_path):
    state, expected = taesd(8, width=8, levels=2), arrays(with_decoder.generate(**QUICK, use_tiny_decoder=True))
    whole = {f"taesd_decoder.{key}": tensor for key, tensor in state.items()}
    whole |= {"taesd_encoder.0.weight": torch.zeros(1), "vae_scale": torch.tensor(1.09)}
    (tmp_path / "both").mkdir()
    write(state, tmp_path / "both/small_decoder.safetensors"), write({}, tmp_path / "both/small_encoder.pth")
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    for source in (write(whole, tmp_path / "whole.safetensors"), tmp_path / "both", tmp_path / "old.pth"):
        with load("demo", tiny_decoder=source) as engine:
            assert same(arrays(engine.generate(**QUICK, use_tiny_decoder=True)), expected)


def test_each_run_has_its_own_decoder(with_decoder, demo):
    jobs = [with_decoder.submit(**QUICK, use_tiny_decoder=choice) for choice in (True, None, True, False)]
    first, full, second, last = (arrays(job.result()) for job in jobs)
    assert close(full, arrays(demo.generate(**QUICK))) and close(full, last)
    assert close(first, second) and psnr(first[0], full[0]) < 30


def test_it_decodes_the_previews(with_decoder):
    heard, request = [], QUICK | dict(num_inference_steps=12)
    result = with_decoder.submit(**request, previews=5, listener=heard.append).result()
    last = [event.image for event in heard if isinstance(event, Preview)][-1]
    small = with_decoder.generate(**request, use_tiny_decoder=True).images[0]
    assert psnr(last, small) > 30 > psnr(last, result.images[0])


def test_a_file_reproduces_and_names_the_decoder_only_if_it_was_used(cli, demo_decoder):
    def generate(name, *words):
        run = cli(*words, "--output-file-path", name)
        assert run.status == 0, run.err
        return np.asarray(Image.open(name)), run.err

    words = [*GENERATE, "--prompt", PROMPT, "--seed", 1, "--tiny-decoder", demo_decoder]
    (small, _), (full, log) = generate("small.png", *words, "--use-tiny-decoder"), generate("full.png", *words)
    assert "only with --use-tiny-decoder" in log and "tiny_decoder" not in str(Image.open("full.png").info)
    again, _ = generate("again.png", "generate", "--config", "small.png", "--device", "cpu")
    assert np.array_equal(again, small) and not np.array_equal(small, full)


def test_as_a_default(with_decoder, demo_decoder, demo):
    with load("demo", tiny_decoder=demo_decoder, use_tiny_decoder=True) as engine:
        assert same(arrays(engine.generate(**QUICK)), arrays(with_decoder.generate(**QUICK, use_tiny_decoder=True)))
        assert same(arrays(engine.generate(**QUICK, use_tiny_decoder=False)), arrays(demo.generate(**QUICK)))
        assert engine.generate(**QUICK, output_type="latent").latents


def test_a_plan_says_whether_it_was_scored_with_it(with_decoder, demo):
    def plan_for(engine, **fields):
        target = engine.processor.target(engine.processor.admit(request | fields))
        return Plan(fitted_for=target, steps=6, first_loop=6, computed=[0, 1, 4])

    def warned(plan, choice):
        return " ".join(with_decoder.processor.admit(request | dict(cache_plan=plan, use_tiny_decoder=choice)).warnings)

    request = QUICK | dict(num_inference_steps=6)
    small, full = plan_for(with_decoder, use_tiny_decoder=True), plan_for(demo)
    assert plan_for(with_decoder, use_tiny_decoder=False) == full and "use_tiny_decoder" not in full.fitted_for.settings
    assert warned(small, True) == warned(full, False) == warned(full, None) == ""
    assert warned(small, False) == warned(small, None) and "use_tiny_decoder True, not unset" in warned(small, None)
    assert "use_tiny_decoder unset, not True" in warned(full, True)


def test_the_model_card_lists_it_only_if_it_is_loaded(demo_decoder):
    def listed(**options):
        processor = open_model(dict(model_path="demo", device="cpu", **options))
        card = card_of(processor.checkpoint, processor.sampling)
        return {card[key].get("use_tiny_decoder", "absent") for key in ("fields", "edit_fields")}

    assert listed() == listed(use_tiny_decoder=False) == {"absent"}
    assert listed(tiny_decoder=demo_decoder) == {False}
    assert listed(tiny_decoder=demo_decoder, use_tiny_decoder=True) == {True}


def test_only_the_output_grows_with_a_videos_length(folder, tmp_path):
    with load(folder("wan21"), tiny_decoder=write(taehv(4, (32,) * 4), tmp_path / "decoder.pth")) as engine:
        extra = []
        for length in (3, 30):
            latents = torch.zeros(1, 4, length, 4, 4)
            with torch.inference_mode(), PeakMemory() as memory:
                output = engine._model.tiny_decoder.decode(latents).sample
            extra.append(memory.peak - output.nbytes)
    assert extra[1] < 1.05 * extra[0]


@pytest.mark.long
def test_the_speed_mode_tunes_the_decoder_that_the_warm_up_uses(with_decoder, demo_decoder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = dict(performance_mode="speed", tiny_decoder=demo_decoder, warmup_request=dict(use_tiny_decoder=True))
    with torch.compiler.set_stance("force_eager"), load("demo", batching_max_size=1, **options) as engine:
        tuned = [entry["what"].partition(" on ")[0] for entry in engine.stats()["speed"]]
        ours, plain = (arrays(each.generate(**QUICK, use_tiny_decoder=True)) for each in (engine, with_decoder))
    assert "tiny decoder" in tuned and "vae" not in tuned and close(ours, plain)


@pytest.mark.long
def test_a_start_that_changes_decoder_tunes_the_new_one(demo_decoder, monkeypatch):
    monkeypatch.setattr(compiler, "build", counting_build(Counter()))
    monkeypatch.setattr(denoiser, "_SHORT_CALL", 0)  # as for a large model, whose stored warm-up is not run again
    options = dict(performance_mode="speed", tiny_decoder=demo_decoder, batching_max_size=1)
    for use_tiny_decoder, name in ((False, "vae"), (True, "tiny decoder")):
        with load("demo", use_tiny_decoder=use_tiny_decoder, **options) as engine:
            assert name in [entry["what"].partition(" on ")[0] for entry in engine.stats()["speed"]]


@pytest.mark.long
def test_the_speed_mode_takes_a_decoder_with_int8_convolutions(tmp_path):
    file = write(taesd(8, levels=2), tmp_path / "decoder.pth")
    options = dict(tiny_decoder=file, use_tiny_decoder=True, batching_max_size=1)
    with load("demo", **options) as plain:
        expected = plain.generate(**QUICK).images[0]
    options |= dict(int8_convolutions="vae", performance_mode="speed")
    with torch.compiler.set_stance("force_eager"), load("demo", **options) as engine:
        assert psnr(engine.generate(**QUICK).images[0], expected) > 35


@pytest.mark.long
def test_one_traced_graph_decodes_a_video_of_any_length(folder, tmp_path):
    graphs = []
    with load(folder("wan21"), tiny_decoder=write(taehv(**NARROW), tmp_path / "decoder.pth")) as engine:
        decoder, latents = engine._model.tiny_decoder, torch.randn(1, 4, 5, 2, 3)
        expected = decoder.decode(latents).sample
        decoder.decoder.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
        assert torch.equal(decoder.decode(latents).sample, expected)
        decoder.decode(latents[:, :, :2])
    assert len(graphs) == 1


@pytest.mark.gpu
def test_on_a_device_with_offload_and_sleep(device, folder, tmp_path):
    options = dict(tiny_decoder=write(taehv(**NARROW), tmp_path / "decoder.pth"), use_tiny_decoder=True)
    with load(folder("wan21"), **options) as engine:
        expected = made(engine, "wan21")
    options |= dict(device=device, dit_precision="fp32", vae_cpu_offload=True, dit_cpu_offload=True)
    with Engine.from_pretrained(folder("wan21"), **options) as engine:
        engine.sleep()
        assert all(weight.is_cpu for weight in engine._model.tiny_decoder.parameters())
        engine.wake_up()
        assert psnr(made(engine, "wan21")[0], expected[0]) > 45


@pytest.mark.long
def test_over_http(with_decoder, demo_decoder, tmp_path):
    request = QUICK | dict(use_tiny_decoder=True)
    with Server(tmp_path, "demo", "--tiny-decoder", demo_decoder) as server:
        image = image_of(server.client.images.generate(prompt=PROMPT, extra_body=request).data[0])
    assert close([np.asarray(image)], arrays(with_decoder.generate(**request)))
    record = json.loads(image.info[PNG_KEY])
    assert (record["use_tiny_decoder"], record["tiny_decoder"]) == (True, NOT_STORED)


def test_a_pipeline_that_never_calls_decode_is_an_error(with_decoder, monkeypatch):
    vae = with_decoder._model.pipeline.vae
    monkeypatch.setitem(vars(vae), "decode", lambda latents, return_dict: (vae.decoder(latents),))
    with pytest.raises(GenerationError, match=r"use_tiny_decoder: .*does not decode"):
        with_decoder.generate(**QUICK, use_tiny_decoder=True)


def test_a_request_for_it_is_refused_where_it_cannot_apply(demo, with_decoder, cli):
    with pytest.raises(RequestError, match=r"use_tiny_decoder: .*loaded with tiny_decoder"):
        demo.submit(**QUICK, use_tiny_decoder=True)
    with pytest.raises(RequestError, match=r"use_tiny_decoder: .*loaded with tiny_decoder"):
        load("demo", use_tiny_decoder=True)
    with pytest.raises(RequestError, match=r"use_tiny_decoder: .*latents"):
        with_decoder.submit(**QUICK, use_tiny_decoder=True, output_type="latent")
    assert "--use-tiny-decoder" in error_line(cli(*GENERATE, "--prompt", PROMPT, "--use-tiny-decoder"))


SMALL = taesd(4, width=8)
MISFITS = {
    "channels": ("sd", "a.pth", taesd(16, width=8), "16 channels.* has image latents of 4 channels"),
    "size": ("sd", "a.pth", taesd(4, width=8, levels=2), "4 x 4 pixels, and .* 8 x 8 pixels"),
    "video for images": ("sd", "a.pth", taehv(**NARROW), "decodes video latents.* has image latents"),
    "images for video": ("qwenimage", "a.pth", SMALL, "decodes image latents.* has video latents"),
    "frames": ("wan21", "a.pth", taehv(**NARROW, strides=(2, 2, 2)), "8 frames, and .* 4 frames"),
    "name": ("sd", "taesdxl_decoder.pth", SMALL, "named for another VAE"),
    "no VAE": ("ddpm", "a.pth", SMALL, "has no image or video VAE"),
    "audio": ("stableaudio", "a.pth", SMALL, "has no image or video VAE"),
    "extra tensor": ("sd", "a.pth", SMALL | {"3.gate": torch.zeros(1)}, "3.gate"),
    "missing tensor": ("sd", "a.pth", {k: v for k, v in SMALL.items() if k != "4.conv.2.weight"}, "cannot read"),
    "missing block": ("sd", "a.pth", {k: v for k, v in SMALL.items() if not k.startswith("5.")}, "cannot read"),
    "full VAE": ("sd", "a.safetensors", {"decoder.conv_in.weight": torch.zeros(1)}, "decoder.conv_in.weight"),
    "encoder": ("sd", "a.safetensors", {"encoder.layers.0.weight": torch.zeros(1)}, "has no decoder"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_is_refused_before_weights_load(case, folder, tmp_path, no_weights):
    family, name, state, message = MISFITS[case]
    with pytest.raises(RequestError, match=f"tiny_decoder: .*{message}"):
        load(folder(family), tiny_decoder=write(state, tmp_path / name))


def test_a_path_that_names_no_single_decoder_is_refused(tmp_path, no_weights):
    (tmp_path / "broken.pth").write_text("text"), write(SMALL, tmp_path / "other.pth")
    for name, message in [("gone.pth", "does not exist"), ("broken.pth", "not a PyTorch"), ("", "several files")]:
        with pytest.raises(RequestError, match=f"tiny_decoder: .*{message}"):
            load("demo", tiny_decoder=tmp_path / name)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_of_more_than_tensors_is_refused(is_zip, tmp_path, no_weights):
    torch.save(SMALL | {"folder": tmp_path}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(RequestError, match=r"tiny_decoder: .*not a PyTorch file that holds only tensors"):
        load("demo", tiny_decoder=tmp_path / "a.pth")


@pytest.mark.parametrize(("name", "parameters"), [("taew2_1", 9_844_611), ("taef2", 1_338_499)])
def test_the_real_sizes(name, parameters, tmp_path):
    """The counts are those of the makers' own networks."""
    network = TinyDecoderFile(str(write_real_size(name, tmp_path))).network
    assert sum(weight.numel() for weight in network.parameters()) == parameters
