"""Engine.from_pipeline runs what the user has put together as stock diffusers does, and follows later changes."""

import copy
import gc
import json
import weakref

import accelerate
import diffusers as D
import numpy as np
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from PIL import Image, ImageOps
from torch.multiprocessing.reductions import StorageWeakRef

from impasto import Engine, ModelError, RequestError
from impasto.media.record import PNG_KEY
from impasto.models.in_memory.model import PipelineModel

import tiny
from helpers import Gate, arrays, close, same, stock, together, watching
from loading import addresses, own_pipeline, write_lora
from lora_files import expected, fresh, generate, short_call
from tiny import controls

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

SD, FLUX = short_call("sd"), short_call("flux")
ENCODER_LORA = dict(endings=("q_proj", "v_proj"), parts=("text_encoder",))


def ours(engine, call):
    return arrays(engine.generate(seed=1, diffusers_kwargs=call))


def assert_as_stock(pipe, call, **options):
    with Engine.from_pipeline(pipe, **options) as engine:
        made = ours(engine, call)
    assert same(made, stock(pipe, 1, **call))
    return made


@pytest.mark.parametrize("family", ["sd-pag", "wan22", "ddpm", "anima"])
def test_the_output_is_the_pipelines_own_and_its_weights_are_shared(folder, family):
    pipe = fresh(folder(family), family)
    right = expected(pipe, family)
    with Engine.from_pipeline(pipe) as engine:
        assert same(arrays(generate(engine, family)), right)
        for name, module in engine._model.modules.items():
            assert module is not getattr(pipe, name) and addresses(module) == addresses(getattr(pipe, name))
        assert same(expected(pipe, family), right)
    assert same(expected(pipe, family), right)


def test_precisions_tiling_and_the_safety_checker_stay_as_they_are(folder):
    class Blackout(torch.nn.Module):
        dtype, device = torch.bfloat16, torch.device("cpu")

        def forward(self, images, clip_input):
            images[:, :, :8] = -1
            return images, [False] * len(images)

    pipe = own_pipeline(folder("sd")).to(torch.bfloat16)
    pipe.register_modules(safety_checker=Blackout(), feature_extractor=controls.T.CLIPImageProcessor())
    pipe.vae.enable_tiling()
    pipe.vae.tile_latent_min_size, pipe.vae.tile_sample_min_size = 4, 32
    (image,) = assert_as_stock(pipe, SD)
    assert not image[:8].any() and image[8:].any()
    assert {weight.dtype for weight in pipe.unet.parameters()} == {torch.bfloat16}


def test_a_users_own_classes_run(folder):
    class Halved(D.UNet2DConditionModel):
        def forward(self, sample, timestep, **kwargs):
            return (super().forward(sample, timestep, **kwargs)[0] / 2,)

    class Hasty(D.EulerDiscreteScheduler):
        def step(self, model_output, timestep, sample, return_dict=True):
            return super().step(1.1 * model_output, timestep, sample, return_dict=return_dict)

    class Styled(D.StableDiffusionPipeline):
        def __call__(self, prompt, style="", **kwargs):
            return super().__call__(prompt + style, **kwargs)

    plain = own_pipeline(folder("sd"))
    unet = Halved.from_pretrained(folder("sd"), subfolder="unet")
    parts = plain.components | dict(unet=unet, scheduler=Hasty.from_config(plain.scheduler.config))
    pipe = Styled(**parts, requires_safety_checker=False)
    assert not same(assert_as_stock(pipe, SD | dict(style=" in oil")), stock(pipe, 1, **SD))


def test_a_users_own_call_gets_the_output_type_that_it_expects(folder):
    class Mirrored(D.StableDiffusionPipeline):
        def __call__(self, prompt, **kwargs):
            output = super().__call__(prompt, **kwargs)
            seen.append(type(output.images[0]))
            if kwargs.get("output_type") != "np":
                output.images = [ImageOps.mirror(image) for image in output.images]
            return output

    plain, seen = own_pipeline(folder("sd")), []
    pipe = Mirrored(**plain.components, requires_safety_checker=False)
    (image,) = stock(plain, 1, **SD)
    with Engine.from_pipeline(pipe) as engine:
        for asked, right in (
            ({}, image[:, ::-1]),
            ({"output_type": "pil"}, image[:, ::-1]),
            ({"output_type": "np"}, image),
        ):
            assert same(ours(engine, SD | asked), [right])
    assert seen == [Image.Image, Image.Image, np.ndarray]


def test_a_combined_pipeline_shares_one_copy_with_the_pipelines_inside_it(folder):
    class Twice(D.DiffusionPipeline):
        def __init__(self, unet, scheduler):
            self.register_modules(unet=unet, scheduler=scheduler)
            self.inner = D.DDPMPipeline(unet, scheduler)

        def __call__(self, num_inference_steps=2, generator=None, output_type="pil") -> D.ImagePipelineOutput:
            self.inner(num_inference_steps=num_inference_steps, generator=generator)
            return self.inner(num_inference_steps=num_inference_steps, generator=generator, output_type=output_type)

    pipe = Twice(**own_pipeline(folder("ddpm")).components)
    with Engine.from_pipeline(pipe) as engine:
        for scheduler in (pipe.scheduler, D.DDPMScheduler(beta_end=0.01)):
            pipe.inner.scheduler = scheduler
            result = engine.generate(seed=1)
            assert same(arrays(result), stock(pipe, 1)) and result.metrics["denoiser_calls_total"] == 4


def test_several_controlnets_run(folder):
    nets = [controls.controlnet("sd", seed).eval() for seed in (1, 2)]
    pipe = D.StableDiffusionControlNetPipeline.from_pretrained(folder("sd"), controlnet=nets)
    assert_as_stock(pipe, SD | dict(image=[controls.EDGES, tiny.GRADIENT], controlnet_conditioning_scale=[1.0, 0.5]))


def doubling(graph, inputs):
    """A compiler whose work shows in the output."""
    return lambda *args: [2 * value if torch.is_tensor(value) else value for value in graph(*args)]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_denoiser_that_the_user_has_compiled_stays_compiled(folder, in_place):
    pipe, call = own_pipeline(folder("ddpm")), short_call("ddpm")
    eager = stock(pipe, 1, **call)
    if in_place:
        pipe.unet.time_embedding.compile(backend=doubling)
    else:
        pipe.unet = torch.compile(pipe.unet, backend=doubling)
    try:
        assert not same(assert_as_stock(pipe, call), eager)
    finally:
        torch.compiler.reset()


def sequential_offload(pipe):
    for module in (pipe.text_encoder, pipe.text_encoder_2, pipe.transformer, pipe.vae):
        accelerate.cpu_offload(module, torch.device("cpu"))  # the pipeline's own method fails on a CPU


def group_offload(pipe):
    pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def layerwise_casting(pipe):
    pipe.transformer.enable_layerwise_casting(torch.bfloat16, torch.float32)


def own_forward(pipe):
    forward = pipe.transformer.forward
    pipe.transformer.forward = lambda **kwargs: (-forward(**kwargs)[0],)


@pytest.mark.parametrize("attach", [sequential_offload, group_offload, layerwise_casting, own_forward])
def test_a_wrapped_module_runs_as_it_is_and_takes_no_option_that_would_change_it(folder, attach, tmp_path):
    pipe = own_pipeline(folder("flux"))
    lora = write_lora(tmp_path / "lora.safetensors", pipe, 1)
    attach(pipe)
    right = stock(pipe, 1, **FLUX)
    with Engine.from_pipeline(pipe) as engine:
        modules = engine._model.modules
        jobs = together(engine, [dict(seed=1, diffusers_kwargs=FLUX)] * 2)
        assert all(close(arrays(job.result()), right) for job in jobs)
        assert same(stock(pipe, 1, **FLUX), right) and same(ours(engine, FLUX), right)
        assert engine._model.modules is modules
        with pytest.raises(RequestError, match="lora_path: would change the pipeline's own"):
            engine.submit(lora_path=lora, diffusers_kwargs=FLUX)
    with pytest.raises(RequestError, match="quantization: would change the pipeline's own transformer"):
        Engine.from_pipeline(pipe, quantization="int8-matmul")


def test_a_cache_of_diffusers_is_refused(folder):
    pipe = own_pipeline(folder("flux"))
    pipe.transformer.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ModelError, match=r"the transformer has a .*disable_cache"):
        Engine.from_pipeline(pipe)


@pytest.mark.parametrize("value", [None, "demo", torch.nn.Linear(1, 1)])
def test_what_is_no_pipeline_is_refused(value):
    with pytest.raises(ModelError, match="is not a diffusers pipeline"):
        Engine.from_pipeline(value)


def test_each_change_to_the_pipeline_reaches_the_next_request(folder, tmp_path):
    pipe, call = own_pipeline(folder("sd")), SD | dict(prompt=f"a {controls.TOKEN}")
    unet_lora = write_lora(tmp_path / "unet.safetensors", pipe, 1, parts=("unet",))
    encoder_lora = write_lora(tmp_path / "encoder.safetensors", pipe, 2, **ENCODER_LORA)

    def fuse_and_unload():  # between two requests, this leaves no trace but the weights' values
        pipe.load_lora_weights(encoder_lora)
        pipe.fuse_lora(lora_scale=3.0)
        pipe.unload_lora_weights()

    changes = {
        "scheduler": lambda: setattr(pipe, "scheduler", D.EulerDiscreteScheduler.from_config(pipe.scheduler.config)),
        "its config": lambda: pipe.scheduler.register_to_config(timestep_spacing="trailing"),
        "a LoRA": lambda: pipe.load_lora_weights(unet_lora, adapter_name="a"),
        "an encoder's": lambda: pipe.load_lora_weights(encoder_lora, adapter_name="b"),
        "their scales": lambda: pipe.set_adapters(["a", "b"], [1.0, 0.3]),
        "off": pipe.disable_lora,
        "on and fused": lambda: (pipe.enable_lora(), pipe.fuse_lora(lora_scale=2.0)),
        "unfused and unloaded": lambda: (pipe.unfuse_lora(), pipe.unload_lora_weights()),
        "fused again": fuse_and_unload,
        "and again": fuse_and_unload,
        "a token": lambda: pipe.load_textual_inversion(str(controls.save_inversion(tmp_path / "toy.safetensors"))),
        "FreeU": lambda: pipe.enable_freeu(0.5, 0.5, 1.5, 1.5),
        "a hook": lambda: pipe.unet.conv_in.register_forward_hook(lambda layer, args, output: -output),
        "a component": lambda: setattr(pipe, "unet", tiny.stable_diffusion().unet.eval()),
        "dtype": lambda: pipe.to(torch.bfloat16),
    }
    with Engine.from_pipeline(pipe) as engine:
        before = ours(engine, call)
        for name, change in changes.items():
            change()
            made = ours(engine, call)
            assert same(made, stock(pipe, 1, **call)) and not same(made, before), name
            before = made


def test_a_call_of_the_pipeline_or_a_new_scheduler_loads_nothing_again(folder):
    pipe = own_pipeline(folder("wan21"))
    with Engine.from_pipeline(pipe) as engine:
        modules = engine._model.modules
        generate(engine, "wan21"), expected(pipe, "wan21")
        pipe.scheduler = D.FlowMatchEulerDiscreteScheduler(shift=7.0)
        assert same(arrays(generate(engine, "wan21")), expected(pipe, "wan21"))
        assert engine._model.modules is modules and engine.stats()["embedding_cache"]["hits"]


def test_a_quantized_copy_follows_the_weights(folder, tmp_path):
    pipe = own_pipeline(folder("flux"))
    with Engine.from_pipeline(pipe, quantization="int8-matmul") as engine:
        before, old = ours(engine, FLUX), weakref.ref(engine._model.denoisers[0])
        pipe.load_lora_weights(write_lora(tmp_path / "lora.safetensors", pipe, 1))
        pipe.fuse_lora(), pipe.unload_lora_weights()
        pipe.save_pretrained(tmp_path / "fused")
        with Engine.from_pretrained(tmp_path / "fused", device="cpu", quantization="int8-matmul") as other:
            assert close(made := ours(engine, FLUX), ours(other, FLUX)) and not close(made, before)
        gc.collect()
        assert old() is None


def test_a_job_that_was_submitted_keeps_the_settings_that_it_found(folder, tmp_path):
    pipe = controls.load_ip_adapter(own_pipeline(folder("sd")), controls.save_ip_adapter("sd", tmp_path))
    call, gate = SD | dict(ip_adapter_image=tiny.GRADIENT), Gate(1)
    strong = stock(pipe, 1, **call)
    with Engine.from_pipeline(pipe) as engine, watching(engine, gate):
        first = engine.submit(seed=1, diffusers_kwargs=call)
        assert gate.reached.wait(60)
        pipe.set_ip_adapter_scale(0.2)
        gate.opened.set()
        assert same(weak := ours(engine, call), stock(pipe, 1, **call))
        assert same(arrays(first.result()), strong) and not same(weak, strong)


def test_what_a_callback_does_to_the_adapters_ends_with_its_request(folder, tmp_path):
    pipe = own_pipeline(folder("sd"))
    pipe.load_lora_weights(write_lora(tmp_path / "lora.safetensors", pipe, 1, parts=("unet",)), adapter_name="a")

    def weaken(pipeline, step, timestep, tensors):
        pipeline.set_adapters("a", 0.1)
        return tensors

    right, weakened = stock(pipe, 1, **SD), stock(copy.deepcopy(pipe), 1, **SD, callback_on_step_end=weaken)
    with Engine.from_pipeline(pipe) as engine:
        assert same(ours(engine, SD | dict(callback_on_step_end=weaken)), weakened) and not same(weakened, right)
        assert same(ours(engine, SD), right) and same(stock(pipe, 1, **SD), right)


def test_a_scale_in_the_call_reaches_the_loras_of_a_cached_encoder(folder, tmp_path):
    pipe = own_pipeline(folder("sd"))
    pipe.load_lora_weights(write_lora(tmp_path / "lora.safetensors", pipe, 1, **ENCODER_LORA))
    calls = [SD | dict(cross_attention_kwargs={"scale": scale}) for scale in (1.0, 0.25)]
    right = [stock(pipe, 1, **copy.deepcopy(call)) for call in calls]
    with Engine.from_pipeline(pipe) as engine:
        assert all(map(same, [ours(engine, call) for call in calls], right)) and not same(*right)


def test_a_change_that_rules_out_an_option_fails_until_it_is_undone(folder):
    pipe = own_pipeline(folder("flux"))
    with Engine.from_pipeline(pipe, quantization="int8-matmul") as engine:
        before = ours(engine, FLUX)
        own_forward(pipe)
        for _ in range(2):
            with pytest.raises(RequestError, match=r"quantization: .* a replaced forward"):
                ours(engine, FLUX)
        del pipe.transformer.forward
        assert same(ours(engine, FLUX), before)


def change_during_loads(monkeypatch, changes):
    """Make one of the changes after each copying of the pipeline, as another thread might."""
    copy_modules = PipelineModel._load_pipeline

    def load(model, components):
        made = copy_modules(model, components)
        next(changes, lambda: None)()
        return made

    monkeypatch.setattr(PipelineModel, "_load_pipeline", load)
    monkeypatch.setattr("impasto.engine.engine._LOAD_DELAYS", [0] * 3)


def test_a_copy_of_half_a_change_is_not_run(folder, monkeypatch):
    pipe = own_pipeline(folder("sd"))
    with Engine.from_pipeline(pipe) as engine:
        pipe.enable_freeu(0.5, 0.5, 1.5, 1.5)
        change_during_loads(monkeypatch, iter([pipe.disable_freeu]))
        assert same(ours(engine, SD), right := stock(pipe, 1, **SD))

        pipe.enable_freeu(0.5, 0.5, 1.5, 1.5)
        change_during_loads(monkeypatch, (lambda n=n: pipe.enable_freeu(n, n, n, n) for n in range(3)))
        with pytest.raises(ModelError, match="another thread keeps changing"):
            ours(engine, SD)
        pipe.disable_freeu()
        assert same(ours(engine, SD), right)


def test_a_component_that_was_replaced_is_freed(folder):
    pipe = own_pipeline(folder("sd"))
    with Engine.from_pipeline(pipe) as engine:
        ours(engine, SD)
        old, pipe.unet = weakref.ref(pipe.unet), copy.deepcopy(pipe.unet)
        ours(engine, SD)
        gc.collect()
        assert old() is None


def test_closing_lets_go_of_the_weights(folder):
    pipe = own_pipeline(folder("sd"))
    with Engine.from_pipeline(pipe) as engine:
        ours(engine, SD)
        storage = StorageWeakRef(pipe.unet.conv_in.weight.untyped_storage())
    pipe.unet.double()
    gc.collect()
    assert storage.expired()


def test_a_saved_output_names_no_model(folder, tmp_path):
    with Engine.from_pipeline(own_pipeline(folder("sd"))) as engine:
        (file,) = engine.generate(seed=1, **SD).save(tmp_path / "fox.png")
    record = json.loads(Image.open(file).text[PNG_KEY])
    assert record["prompt"] == SD["prompt"] and "model_path" not in record
