"""Each load option does to a pipeline in memory what it does to the model's files, or is refused by name."""

import copy
from collections import Counter

import pytest
import torch
from tiny_decoders import taesd, write
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from impasto import Engine, ImpastoError, RequestError
from impasto.compilation import autotune, background, compiler
from impasto.engine.open_model import open_model
from impasto.models.demo import FOLDER
from impasto.models.in_memory.options import APPLIED, REFUSED
from impasto.options import OFFLOAD_FIELDS, PARALLEL_FIELDS, ModelOptions

import tiny
from helpers import PROMPT, arrays, close, on_device, same, stock, together
from kernel_times import assume_gain
from loading import counting_build, load, own_pipeline, write_lora
from lora_files import short_call
from tiny import controls

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CALL = dict(prompt=PROMPT, height=64, width=64, num_inference_steps=2, max_sequence_length=8)
FLUX = short_call("flux")
# Options whose effect is compared with that on the model's files, and whether they change the output.
COMPARED = [
    (dict(dit_precision="bf16"), True),
    (dict(vae_precision="bf16"), True),
    (dict(quantization="int8"), True),
    (dict(quantization="int8-matmul", quantization_ignored_layers=["to_q"]), True),
    (dict(text_encoder_quantization="int8"), True),
    (dict(int8_convolutions="vae"), True),
    (dict(attention_backend="sol_attn", attention_backend_config={"tau": 1.0}), False),
    (dict(attention_backend="_native_math", vae_tiling=True, vae_slicing=True), False),
    (dict.fromkeys(set(OFFLOAD_FIELDS) - {"image_encoder_cpu_offload"}, True), False),
    (dict(device="cpu", backend="diffusers", trust_remote_code=True, pipeline_class_name="FluxPipeline"), False),
    (dict(batching_max_size=1, embedding_cache_mb=0, warmup_request=CALL), False),
]
TESTED_APART = {"model_path", "accelerator_path", "tiny_decoder", "upsampler_path", "image_encoder_cpu_offload"}
COMPILING = [dict(enable_torch_compile=True), dict(performance_mode="speed")]
ATTACHING = {"controlnet_path", "ip_adapter_path", "ip_adapter_image_encoder_path"}
ATTACHING |= {"textual_inversion_path", "textual_inversion_token"}
VALUES_TO_REFUSE = dict.fromkeys(PARALLEL_FIELDS, 2) | dict(enable_cfg_parallel=True, gpu_ids=[0, 1], auto_offload=True)


def ours(engine, call=CALL, **options):
    return arrays(engine.generate(seed=1, diffusers_kwargs=call, **options))


def state_of(pipe):
    """Return all that an option might change: the layers' classes, attributes and hooks, and the weights."""
    modules = [module for module in pipe.components.values() if isinstance(module, torch.nn.Module)]
    layers = [layer for module in modules for layer in module.modules()]
    return [
        [(type(layer), set(vars(layer)), len(layer._forward_pre_hooks), set(layer._modules)) for layer in layers],
        [dict(vars(layer.processor)) for layer in layers if "processor" in vars(layer)],
        [(w.data_ptr(), w.dtype, w.stride(), w.sum().item()) for module in modules for w in module.parameters()],
        (pipe.vae.use_tiling, pipe.vae.use_slicing),
    ]


@pytest.fixture(scope="module")
def demo_pipe():
    """Return the demo as a pipeline, with its output and its state."""
    pipe = own_pipeline(FOLDER)
    return pipe, stock(pipe, 1, **CALL), state_of(pipe)


def assert_unchanged(demo_pipe):
    pipe, output, state = demo_pipe
    assert state_of(pipe) == state and same(stock(pipe, 1, **CALL), output)


def test_every_load_option_is_applied_and_tested_or_refused_with_a_remedy():
    assert sorted([*APPLIED, *REFUSED]) == sorted(ModelOptions.model_fields)
    tested = {field for options in [*(options for options, _ in COMPARED), *COMPILING] for field in options}
    assert tested | TESTED_APART | ATTACHING == set(APPLIED)


@pytest.mark.parametrize("field", REFUSED)
def test_an_option_that_does_not_apply_is_refused_by_name(demo_pipe, field):
    options = {field: VALUES_TO_REFUSE.get(field, "other")}
    with pytest.raises(RequestError, match="does not apply to a pipeline in memory") as error:
        Engine.from_pipeline(demo_pipe[0], **options)
    assert error.value.field == field and REFUSED[field] in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(model_path="demo"), "model_path: names a model"),
        (dict(quantization="bnb-4bit"), "quantization: .* BitsAndBytesConfig"),
        (dict(pipeline_class_name="FluxImg2ImgPipeline"), r"pipeline_class_name: .* FluxImg2ImgPipeline\.from_pipe"),
        (dict(seed=1), "seed: belongs to a request"),
    ],
)
def test_a_value_that_does_not_apply_is_refused_by_name(demo_pipe, options, message):
    with pytest.raises(RequestError, match=message):
        Engine.from_pipeline(demo_pipe[0], **options)


@pytest.mark.parametrize(("options", "is_lossy"), COMPARED, ids=[min(options) for options, _ in COMPARED])
def test_an_option_does_what_it_does_to_files_and_leaves_the_pipeline_alone(demo_pipe, options, is_lossy, monkeypatch):
    assume_gain(monkeypatch, 2)
    pipe, plain, _ = demo_pipe
    with Engine.from_pretrained(FOLDER, **{"device": "cpu"} | options) as from_files:
        right, record = ours(from_files), from_files._model.record
    with Engine.from_pipeline(pipe, **options) as engine:
        assert same(ours(engine), right) and not (is_lossy and same(right, plain))
        assert engine._model.record | {"model_path": str(FOLDER)} == record
        assert_unchanged(demo_pipe)
    assert_unchanged(demo_pipe)


def test_a_tiny_decoder_and_a_users_accelerator_apply(demo_pipe, tmp_path):
    (file := tmp_path / "own.py").write_text(
        "from impasto.accelerators.base import Accelerator\n\nclass Own(Accelerator):\n    name = 'own'\n"
    )
    decoder = write(taesd(8, width=8, levels=2), tmp_path / "decoder.pth")
    options = dict(tiny_decoder=decoder, use_tiny_decoder=True, accelerator_path=file)
    with Engine.from_pipeline(demo_pipe[0], **options) as engine, load(FOLDER, **options) as from_files:
        assert same(made := ours(engine), ours(from_files)) and not close(made, demo_pipe[1])
        assert engine.processor.accelerators.is_custom("own")
        assert_unchanged(demo_pipe)


def configs_of(pipe):
    configs = [pipe.config, vars(pipe.unet.config), pipe.text_encoder.config.to_dict(), pipe.tokenizer.get_vocab()]
    return [dict(each) for each in configs]


def test_attachments_go_to_the_engines_copy(folder, tmp_path):
    options = dict(
        controlnet_path=controls.save_controlnet("sd", tmp_path / "net"),
        ip_adapter_path=controls.save_ip_adapter("sd", tmp_path),
        ip_adapter_image_encoder_path=tmp_path / "image_encoder",
        textual_inversion_path=controls.save_inversion(tmp_path / "toy.safetensors"),
        textual_inversion_token="<own>",
    )
    pipe, call = own_pipeline(folder("sd")), short_call("sd") | dict(prompt="a <own>")
    request = call | dict(seed=1, control_image_path=controls.EDGES, ip_adapter_image_path=tiny.GRADIENT)
    plain, state, configs = stock(pipe, 1, **call), state_of(pipe), configs_of(pipe)
    with load(folder("sd"), **options) as from_files:
        right = arrays(from_files.generate(**request))
    with Engine.from_pipeline(pipe, **options) as engine:
        assert same(arrays(engine.generate(**request)), right) and not close(right, plain)
        assert (state_of(pipe), configs_of(pipe)) == (state, configs) and same(stock(pipe, 1, **call), plain)
        for name in ("scheduler", "tokenizer", "unet"):
            setattr(pipe, name, copy.deepcopy(getattr(pipe, name)))
            assert same(arrays(engine.generate(**request)), right)


@pytest.mark.parametrize("field", ["controlnet_path", "ip_adapter_path"])
def test_an_attachment_does_not_replace_the_pipelines_own(folder, tmp_path, field):
    pipe = controls.PIPELINES["sd"][0].from_pretrained(folder("sd"), controlnet=controls.controlnet("sd"))
    controls.load_ip_adapter(pipe, controls.save_ip_adapter("sd", tmp_path))
    with pytest.raises(RequestError, match=f"{field}: the pipeline has an? .* already"):
        Engine.from_pipeline(pipe, **{field: tmp_path})


def test_an_upsampler_applies(folder, tmp_path):
    tiny.build_upsampler(tmp_path)
    call = short_call("ltx2") | dict(height=128, width=128)
    pipe, options = own_pipeline(folder("ltx2")), dict(upsampler_path=tmp_path)
    with Engine.from_pipeline(pipe, **options) as engine, load(folder("ltx2"), **options) as from_files:
        assert same(ours(engine, call), ours(from_files, call))


def test_weights_that_the_user_has_quantized_run_and_are_not_quantized_or_cast_again(folder):
    pipe = own_pipeline(folder("flux"))
    quantize_(pipe.transformer, Int8WeightOnlyConfig(set_inductor_config=False))
    with Engine.from_pipeline(pipe, dit_cpu_offload=True) as engine:
        assert close(ours(engine, FLUX), stock(pipe, 1, **FLUX))
        assert (
            engine.processor.checkpoint.fingerprint == open_model({"model_path": folder("flux")}).checkpoint.fingerprint
        )
    for field, value in dict(quantization="int8-matmul", dit_precision="bf16").items():
        with pytest.raises(RequestError, match=f"{field}: the pipeline's transformer is quantized already"):
            Engine.from_pipeline(pipe, **{field: value})


def test_lora_path_adds_to_the_pipelines_own_loras(folder, tmp_path):
    pipe, both = own_pipeline(folder("flux")), own_pipeline(folder("flux"))
    own, added = (write_lora(tmp_path / f"{seed}.safetensors", pipe, seed) for seed in (1, 2))
    pipe.load_lora_weights(own)
    both.load_lora_weights(own, adapter_name="own"), both.load_lora_weights(added, adapter_name="added")
    both.set_adapters(["own", "added"])
    alone = stock(pipe, 1, **FLUX)
    with Engine.from_pipeline(pipe, lora_path=added) as engine:
        assert close(made := ours(engine, FLUX), stock(both, 1, **FLUX)) and not close(made, alone)
        assert same(stock(pipe, 1, **FLUX), alone) and same(ours(engine, FLUX, lora_path=[]), alone)
    with Engine.from_pipeline(pipe, quantization="int8-matmul") as engine:
        layer = engine._model.denoisers[0].transformer_blocks[0].attn.to_q
        assert layer.base_layer.format and {type(factor) for factor in layer.lora_A.values()} == {torch.nn.Linear}
        assert not close(ours(engine, FLUX), stock(own_pipeline(folder("flux")), 1, **FLUX))


@pytest.mark.long
@pytest.mark.parametrize("options", COMPILING, ids=min)
def test_compiling_leaves_the_pipeline_eager_and_follows_its_loras(folder, options, monkeypatch, tmp_path):
    counts = Counter()
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(background, "_WORKER", "traced_graphs")
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)
    pipe, call = own_pipeline(folder("wan21")), short_call("wan21") | dict(height=32, width=32)
    own, added = (write_lora(tmp_path / f"{seed}.safetensors", pipe, seed) for seed in (1, 2))
    pipe.load_lora_weights(own, adapter_name="own")
    with Engine.from_pipeline(pipe, warmup_request=call, batching_max_size=1, lora_path=added, **options) as engine:
        for scale in (1.0, 0.3):
            pipe.set_adapters("own", scale)
            runs, right, state = counts["run"], stock(pipe, 1, **call), state_of(pipe)
            assert counts["run"] == runs
            engine.follow_pipeline()
            runs = counts["run"]
            assert close(ours(engine, call, lora_path=[]), right) and counts["run"] > runs
            assert not close(ours(engine, call), right)
            assert state_of(pipe) == state and same(stock(pipe, 1, **call), right)
    torch.compiler.reset()


def devices_of(module):
    return {weight.device.type for weight in module.parameters()}


def model_offload(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def model_offload_of_a_wrapped_module(pipe, device):
    decode = pipe.vae.decode
    pipe.vae.decode = lambda *args, **kwargs: decode(*args, **kwargs)
    pipe.enable_model_cpu_offload(device=device)


def sequential_offload(pipe, device):
    pipe.enable_sequential_cpu_offload(device=device)


def group_offload(pipe, device):
    pipe.enable_group_offload(torch.device(device), offload_type="leaf_level")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "offload", [model_offload, model_offload_of_a_wrapped_module, sequential_offload, group_offload]
)
def test_an_offloaded_pipeline_runs_on_its_execution_device_and_stays_offloaded(folder, device, offload):
    offload(pipe := own_pipeline(folder("flux")), device)
    right = stock(pipe, 1, **FLUX)
    with Engine.from_pipeline(pipe) as engine:
        assert engine._model.device.type == device
        short, long = (dict(seed=1, diffusers_kwargs=FLUX | dict(num_inference_steps=steps)) for steps in (2, 5))
        first, second = together(engine, [short, long])  # one ends, and frees the hooks, while the other is paused
        assert close(arrays(first.result()), right)
        assert close(arrays(second.result()), stock(pipe, 1, **long["diffusers_kwargs"]))
        assert close(ours(engine, FLUX), right)
        assert device not in devices_of(engine._model.denoisers[0]) | devices_of(pipe.transformer)
    assert same(stock(pipe, 1, **FLUX), right)


@pytest.mark.gpu
def test_the_engine_follows_the_pipeline_to_another_device(folder, device):
    pipe = own_pipeline(folder("flux"))
    with Engine.from_pipeline(pipe) as engine:
        assert same(ours(engine, FLUX), stock(pipe, 1, **FLUX)) and devices_of(engine._model.denoisers[0]) == {"cpu"}
        pipe.to(device)
        assert same(ours(engine, FLUX), stock(pipe, 1, **FLUX)) and devices_of(engine._model.denoisers[0]) == {device}
        with pytest.raises(ImpastoError, match="sleeping would free nothing"):
            engine.sleep()
        assert ours(engine, FLUX)
    with pytest.raises(RequestError, match="dit_cpu_offload: would free nothing"):
        Engine.from_pipeline(pipe, dit_cpu_offload=True)
    with Engine.from_pipeline(pipe, quantization="int8-matmul") as engine:
        assert ours(engine, FLUX) and devices_of(engine._model.denoisers[0]) == {device}


@pytest.mark.gpu
def test_a_device_moves_only_the_engines_copy(folder, device, tmp_path):
    pipe, moved = (own_pipeline(folder("sd")) for _ in range(2))
    for each in (pipe, moved):
        controls.load_ip_adapter(each, controls.save_ip_adapter("sd", tmp_path))
    call = on_device(short_call("sd") | dict(ip_adapter_image=tiny.GRADIENT), device)
    right = stock(moved.to(device), 1, **call)
    with Engine.from_pipeline(pipe, device=device, image_encoder_cpu_offload=True) as engine:
        assert close(ours(engine, call), right)
        assert devices_of(engine._model.denoisers[0]) == {device} and devices_of(pipe.unet) == {"cpu"}
        assert devices_of(engine._model.modules["image_encoder"]) == {"cpu"}
        engine.sleep(), engine.wake_up()
        assert close(ours(engine, call), right)
