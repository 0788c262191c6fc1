"""`controlnet_path`, against stock diffusers with the same nets."""

import functools
import json
import re
import shutil

import diffusers as D
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.models.memory.footprint import Footprint
from impasto.tune.store import Store

import original_names
import tiny
from helpers import arrays, psnr, same, stock, stock_pipeline
from loading import load
from tiny.controls import EDGES, PIPELINES, controlnet, save_controlnet
from tiny.parts import without_zeros

MASK = Image.linear_gradient("L").resize((64, 64)).point(lambda value: 255 * (value > 128))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """Return a function that gives the folder of a tiny ControlNet."""
    return functools.cache(lambda family, *how: save_controlnet(family, tmp_path_factory.mktemp(family), *how))


@pytest.fixture(scope="module")
def sd(folder, net):
    with load(folder("sd"), controlnet_path=net("sd")) as engine:
        yield engine


def ours(engine, family, **request):
    return arrays(engine.generate(seed=1, **tiny.CALLS[family] | request))


def theirs(folder, family, nets, pipeline=None, component="controlnet", **call):
    pipe = (pipeline or PIPELINES[family][0]).from_pretrained(folder(family), **{component: nets})
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(1 ^ 0x9E3779B9)  # as a run's is: SD3 samples its control image from the global generator
    return stock(pipe, 1, **tiny.CALLS[family] | call)


@pytest.mark.parametrize("family", PIPELINES)
def test_each_family_matches_stock_with_and_without_a_control_image(folder, net, family):
    control = {PIPELINES[family][1]: EDGES, "controlnet_conditioning_scale": 0.7}
    with load(folder(family), controlnet_path=net(family)) as engine:
        controlled = ours(engine, family, control_image_path=EDGES, controlnet_conditioning_scale=0.7)
        other = ours(engine, family, control_image_path=tiny.GRADIENT, controlnet_conditioning_scale=0.7)
        plain = ours(engine, family)
    assert same(controlled, theirs(folder, family, controlnet(family), **control))
    assert same(plain, stock(stock_pipeline(folder(family)), 1, **tiny.CALLS[family]))
    assert not same(controlled, other)


def test_with_an_image_and_a_mask(sd, folder):
    request, call = dict(image_path=tiny.GRADIENT, strength=0.8), dict(image=tiny.GRADIENT, strength=0.8)
    edit, inpaint = D.StableDiffusionControlNetImg2ImgPipeline, D.StableDiffusionControlNetInpaintPipeline
    assert same(
        ours(sd, "sd", **request, control_image_path=EDGES, diffusers_kwargs=dict(control_guidance_end=0.5)),
        theirs(folder, "sd", controlnet("sd"), edit, **call, control_image=EDGES, control_guidance_end=0.5),
    )
    assert same(
        ours(sd, "sd", **request, control_image_path=EDGES, mask_path=MASK),
        theirs(folder, "sd", controlnet("sd"), inpaint, **call, control_image=EDGES, mask_image=MASK),
    )
    plain = stock_pipeline(folder("sd"), D.StableDiffusionImg2ImgPipeline)
    assert same(ours(sd, "sd", **request), stock(plain, 1, **tiny.BASE, **call))


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_several_nets(folder, net, family):
    images, nets = [EDGES, tiny.GRADIENT], [controlnet(family), controlnet(family, 2)]
    with load(folder(family), controlnet_path=[net(family), net(family, 2)]) as engine:
        for given, each in (([0.4, 0.9], [0.4, 0.9]), (0.5, [0.5, 0.5]), (None, [1.0, 1.0])):
            call = {PIPELINES[family][1]: images, "controlnet_conditioning_scale": each}
            made = ours(engine, family, control_image_path=images, controlnet_conditioning_scale=given)
            assert same(made, theirs(folder, family, nets, **call))
        with pytest.raises(RequestError, match="control_image_path: has 1 images, and controlnet_path has 2"):
            ours(engine, family, control_image_path=EDGES)
        with pytest.raises(RequestError, match="controlnet_conditioning_scale: has 3 values for 2 ControlNets"):
            ours(engine, family, control_image_path=images, controlnet_conditioning_scale=[1, 1, 1])


def test_union_models_take_an_image_for_each_mode(folder, net):
    images, modes = [EDGES, tiny.GRADIENT], dict(control_mode=[0, 3])
    with load(folder("sdxl"), controlnet_path=net("sdxl", 1, True)) as engine:
        made = ours(engine, "sdxl", control_image_path=images, diffusers_kwargs=modes)
    pipeline, union = D.StableDiffusionXLControlNetUnionPipeline, controlnet("sdxl", 1, True)
    assert same(made, theirs(folder, "sdxl", union, pipeline, control_image=images, **modes))

    with load(folder("flux"), controlnet_path=[net("flux", 1, True)] * 2) as engine:
        made = ours(engine, "flux", control_image_path=images, diffusers_kwargs=modes)
        assert len(set(engine._model.modules["controlnet"].nets)) == 1
    union, scales = [controlnet("flux", 1, True)] * 2, [1.0, 1.0]
    assert same(
        made, theirs(folder, "flux", union, control_image=images, controlnet_conditioning_scale=scales, **modes)
    )


@pytest.mark.parametrize(
    ("family", "union", "name"), [("sdxl", True, "ControlNetModel"), ("sd3", False, "ControlNetSD3")]
)
def test_a_config_may_name_an_earlier_class(folder, net, tmp_path, family, union, name):
    config = shutil.copytree(net(family, 1, union), tmp_path / "net") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": name}))
    with load(folder(family), controlnet_path=config.parent) as engine:
        assert type(engine._model.modules["controlnet"]) is type(controlnet(family, 1, union))


def test_the_first_request_matches_stock_where_the_pipeline_adds_a_layer_to_the_net(folder, tmp_path):
    """SD 3.5's nets have no position embedding, and get a copy of the transformer's."""
    lacking = dict(joint_attention_dim=None, caption_projection_dim=None, use_pos_embed=False, pos_embed_type=None)
    made = without_zeros(D.SD3ControlNetModel.from_config(controlnet("sd3").config, **lacking)).eval()
    made.save_pretrained(tmp_path)
    with load(folder("sd3"), controlnet_path=tmp_path) as engine:
        assert same(ours(engine, "sd3", control_image_path=EDGES), theirs(folder, "sd3", made, control_image=EDGES))


def test_a_t2i_adapter(folder, tmp_path):
    adapter = D.T2IAdapter(in_channels=1, channels=[16, 16], downscale_factor=16, adapter_type="full_adapter_xl")
    adapter.save_pretrained(tmp_path)
    with load(folder("sd"), controlnet_path=tmp_path) as engine:
        made = ours(engine, "sd", control_image_path=EDGES, controlnet_conditioning_scale=0.5, height=128, width=128)
    call = dict(image=EDGES.convert("L"), adapter_conditioning_scale=0.5, height=128, width=128)
    assert same(made, theirs(folder, "sd", adapter, D.StableDiffusionAdapterPipeline, "adapter", **call))


def test_a_light_t2i_adapter_lists_its_last_width_once(folder, tmp_path):
    adapter = D.T2IAdapter(channels=[16], num_res_blocks=1, downscale_factor=8, adapter_type="light_adapter")
    adapter.save_pretrained(tmp_path)
    open_model(dict(model_path=folder("sd"), controlnet_path=tmp_path, device="cpu"))
    D.T2IAdapter.from_config(adapter.config, channels=[32]).save_pretrained(tmp_path)
    with pytest.raises(RequestError, match=r"its block_out_channels is \[32, 32\]"):
        load(folder("sd"), controlnet_path=tmp_path)


def test_a_second_net_in_a_folder_has_its_own_config(folder, net, tmp_path):
    shutil.copytree(net("sdxl", 1, True), tmp_path, dirs_exist_ok=True)
    larger = D.ControlNetUnionModel.from_config(controlnet("sdxl", 1, True).config, num_control_type=8)
    larger.to_json_file(tmp_path / "config_promax.json")
    save_file(larger.state_dict(), file := tmp_path / "diffusion_pytorch_model_promax.safetensors")
    for source, modes in ((file, 8), (tmp_path, 6)):
        with load(folder("sdxl"), controlnet_path=source) as engine:
            assert engine._model.modules["controlnet"].config.num_control_type == modes


def test_a_checkpoint_with_its_own_net_takes_either_spelling(sd, folder, net, tmp_path):
    pipeline = D.StableDiffusionControlNetPipeline
    pipeline.from_pretrained(folder("sd"), controlnet=controlnet("sd", 2)).save_pretrained(tmp_path)
    expected = theirs(folder, "sd", controlnet("sd", 2), image=EDGES, controlnet_conditioning_scale=0.5)
    with load(tmp_path) as engine:
        assert same(ours(engine, "sd", control_image_path=EDGES, controlnet_conditioning_scale=[0.5]), expected)
        old = dict(image_path=EDGES, diffusers_kwargs=dict(controlnet_conditioning_scale=0.5))
        assert same(ours(engine, "sd", **old), expected)
    for path, options in ((tmp_path, {}), (folder("sd"), dict(pipeline_class_name=pipeline.__name__))):
        with load(path, controlnet_path=net("sd"), **options) as engine:
            assert same(ours(engine, "sd", control_image_path=EDGES), ours(sd, "sd", control_image_path=EDGES))


def original_name(key):
    """Return a tensor's name in the files of ControlNet's authors."""
    if found := re.fullmatch(r"controlnet_cond_embedding\.(conv_in|conv_out|blocks\.(\d))\.(\w+)", key):
        index = {"conv_in": 0, "conv_out": 14}.get(found[1]) if found[2] is None else 2 * int(found[2]) + 2
        return f"control_model.input_hint_block.{index}.{found[3]}"
    key = re.sub(r"^controlnet_down_blocks\.(\d+)", r"zero_convs.\1.0", key)
    key = key.replace("controlnet_mid_block", "middle_block_out.0")
    for pattern, replacement in original_names.SDXL.renames:
        key = re.sub(pattern, replacement, key)
    return f"control_model.{key}"


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_single_file_in_the_authors_names(folder, tmp_path, family):
    made = without_zeros(D.ControlNetModel.from_unet(stock_pipeline(folder(family)).unet))
    tensors, file = {original_name(key): value for key, value in made.state_dict().items()}, tmp_path / "a.safetensors"
    save_file(tensors, file)
    with load(folder(family), controlnet_path=file) as engine:
        loaded = engine._model.modules["controlnet"].state_dict()
    assert loaded.keys() == made.state_dict().keys()
    assert all(torch.equal(loaded[key], value) for key, value in made.state_dict().items())


def test_a_single_file_with_its_config(folder, net, tmp_path):
    file = shutil.copy(net("flux") / "diffusion_pytorch_model.safetensors", tmp_path / "canny.safetensors")
    with pytest.raises(RequestError, match=r"controlnet_path: .*put its config.json beside"):
        load(folder("flux"), controlnet_path=file)
    shutil.copy(net("flux") / "config.json", tmp_path)
    with load(folder("flux"), controlnet_path=file) as engine:
        made = ours(engine, "flux", control_image_path=EDGES)
    assert same(made, theirs(folder, "flux", controlnet("flux"), control_image=EDGES))

    save_file(load_file(file) | {"stray": torch.ones(1)}, tmp_path / "more.safetensors")
    with pytest.raises(RequestError, match="has the unknown tensor stray"):
        load(folder("flux"), controlnet_path=tmp_path / "more.safetensors")
    shutil.move(tmp_path / "more.safetensors", tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(RequestError, match="has the unknown tensor stray"):
        load(folder("flux"), controlnet_path=tmp_path)


def test_nets_that_do_not_fit_are_refused_before_weights_load(folder, net, no_weights, tmp_path):
    for family, options, message in [
        ("sd", dict(controlnet_path=net("sdxl")), "its cross_attention_dim is 64, and the model's is 32"),
        ("sd", dict(controlnet_path=net("flux")), "is a FluxControlNetModel, which StableDiffusion.* cannot use"),
        ("sdxl", dict(controlnet_path=[net("sdxl"), net("sdxl", 1, True)]), "mixes a"),
        ("zimage", dict(controlnet_path=[net("zimage")] * 2), "takes one ControlNet"),
        ("zimage", dict(controlnet_path=net("zimage"), dit_cpu_offload=True), "cannot be offloaded"),
        ("wan21", dict(controlnet_path=net("sd")), "no ControlNet pipeline for WanPipeline"),
        ("sd", dict(controlnet_path=tmp_path / "absent"), "does not exist"),
        ("sd", dict(controlnet_path=tmp_path), "has no config.json"),
        ("sd", dict(controlnet_path=net("sd"), num_gpus=2), "rules out num_gpus"),
    ]:
        with pytest.raises(RequestError, match=f"controlnet_path: .*{message}"):
            load(folder(family), **options)


def test_inputs_with_nothing_to_act_on_are_refused(sd, engine):
    with pytest.raises(RequestError, match="control_image_path: needs a ControlNet; load with controlnet_path"):
        ours(engine("sd"), "sd", control_image_path=EDGES)
    with pytest.raises(RequestError, match="controlnet_conditioning_scale: has no effect without a control image"):
        ours(sd, "sd", controlnet_conditioning_scale=0.5)


def test_the_record_reproduces_an_output_on_the_command_line(cli, folder, net, tmp_path):
    EDGES.save(tmp_path / "edges.png")
    request = ["--prompt", "a fox", "--num-inference-steps", 2, "--control-image-path", "edges.png", "edges.png"]
    request += ["--controlnet-conditioning-scale", 0.5, 0.8, "--controlnet-path", net("sd"), net("sd", 2)]
    assert cli("generate", folder("sd"), *request, "--output-file-path", "a.png").status == 0
    assert cli("generate", "--config", "a.png", "--output-file-path", "b.png").status == 0
    assert Image.open("a.png").tobytes() == Image.open("b.png").tobytes()


def test_the_net_counts_in_precision_memory_plans_and_tuning(folder, net, tmp_path):
    path = shutil.copytree(net("sd"), tmp_path / "net")
    with load(folder("sd"), controlnet_path=path, dit_precision="fp16", controlnet_conditioning_scale=0.5) as engine:
        loaded = engine._model.held["controlnet"]
        assert loaded.dtype == torch.float16

    def opened():
        return open_model(dict(model_path=folder("sd"), controlnet_path=path, device="cpu", dit_precision="fp16"))

    def fitted_for(processor, **request):
        return processor.target(processor.admit(tiny.CALLS["sd"] | request)).settings.get("controlnet_path")

    before = opened()
    weights = Footprint(before.checkpoint, torch.device("cpu"), {}).weights(before.checkpoint.options)
    assert {each.name: each.size for each in weights}["controlnet"] == sum(w.nbytes for w in loaded.parameters())
    keys = fitted_for(before, control_image_path=EDGES), Store(before).folder
    assert fitted_for(before) is None
    shutil.rmtree(path)
    save_controlnet("sd", path, seed=2)
    assert fitted_for(opened(), control_image_path=EDGES) not in keys
    assert Store(opened()).folder not in keys


@pytest.mark.gpu
def test_with_offload_and_sleep(device, folder, net, sd):
    options = dict(device=device, dit_precision="fp32", dit_cpu_offload=True, text_encoder_cpu_offload=True)
    with Engine.from_pretrained(folder("sd"), controlnet_path=net("sd"), **options) as engine:
        engine.sleep()
        assert all(weight.is_cpu for weight in engine._model.held["controlnet"].parameters())
        engine.wake_up()
        request = dict(control_image_path=EDGES, speedup=2, num_inference_steps=16)
        made = ours(engine, "sd", **request, diffusers_kwargs=dict(guess_mode=True))
    assert psnr(made[0], ours(sd, "sd", **request, diffusers_kwargs=dict(guess_mode=True))[0]) > 40


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "count"), [("sd", 1), ("flux", 2), ("sd3", 1), ("qwenimage", 1)])
def test_layerwise_offload_streams_the_nets_blocks_too(device, folder, net, family, count):
    options = dict(controlnet_path=[net(family)] * count, dit_precision="fp32")
    request = dict(control_image_path=[EDGES] * count, speedup=2, num_inference_steps=16)
    with Engine.from_pretrained(folder(family), device=device, dit_layerwise_offload=True, **options) as engine:
        made = ours(engine, family, **request)
        on_host = sum(weight.nbytes for weight in engine._model.held["controlnet"].parameters() if weight.is_cpu)
        checkpoint = engine.processor.checkpoint
        weights = Footprint(checkpoint, None, {}).weights(checkpoint.options)
    assert on_host == next(sum(each.blocks) for each in weights if each.name == "controlnet") > 0
    # Also on the device, as SD3 samples its control image from the device's generator.
    with Engine.from_pretrained(folder(family), device=device, **options) as engine:
        assert psnr(made[0], ours(engine, family, **request)[0]) > 40


def test_the_estimate_counts_a_streamed_nets_blocks_on_the_host(folder, net):
    def on_host(**options):
        checkpoint = open_model(dict(model_path=folder("flux"), dit_precision="fp32", **options)).checkpoint
        return Footprint(checkpoint, None, {}).host_bytes(checkpoint.options)

    blocks = sum(weight.nbytes for name, weight in controlnet("flux").named_parameters() if "blocks." in name)
    streamed = dict(dit_layerwise_offload=True)
    assert on_host(controlnet_path=net("flux"), **streamed) - on_host(**streamed) == blocks
    assert on_host(controlnet_path=net("flux")) == 0
