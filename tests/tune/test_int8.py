"""The load options that tuning proposes for 8-bit products."""

import functools
import weakref

import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.tune import int8
from impasto.tune.int8 import choose_layers, int8_options, sensitive_layers
from impasto.utils.module_paths import matches_any
from impasto.utils.tensors import tensors_in

import tiny
from helpers import CIFAR, QUICK, ROOT, arrays, blocked, same
from loading import load, made, own_pipeline, write_lora
from weight_files import write_quantized

OUTLIER = "transformer_blocks.0.attn.to_out.0"


@pytest.fixture(scope="module")
def with_outlier(folder, tmp_path_factory):
    """A FLUX in which one layer's input has a huge channel that its weight ignores, so rounding loses the others."""
    pipe, path = own_pipeline(folder("flux")), tmp_path_factory.mktemp("outlier")
    attention = pipe.transformer.transformer_blocks[0].attn
    attention.to_v.bias.data[0] = 300
    attention.to_out[0].weight.data[:, 0] = 0
    attention.to_add_out.weight.data[:] = 0  # it has the same channel in its input
    pipe.save_pretrained(path)
    return path


def options_for(path, **options):
    return int8_options(open_model({"model_path": path, "device": "cpu", **options}).checkpoint)


def measuring(engine, family="flux", steps=4):
    call = tiny.CALLS[family] | dict(num_inference_steps=steps)
    resolved = engine.processor.admit(dict(seed=1, diffusers_kwargs=call))
    return engine.submit_work(functools.partial(sensitive_layers, resolved))


def proposed(engine, family="flux", steps=4):
    return measuring(engine, family, steps).result()


def latent(engine):
    return engine.generate(seed=2, diffusers_kwargs=tiny.CALLS["flux"] | dict(output_type="latent")).latents[0]


def state_of(denoiser):
    members = [(path, vars(module).get("forward")) for path, module in denoiser.named_modules()]
    return members, [(id(weight), weight.requires_grad, weight.grad) for weight in denoiser.parameters()]


def test_the_options_suit_the_model():
    assert options_for("demo") == dict(quantization="int8-matmul", int8_convolutions="vae")
    assert options_for("demo", enable_cfg_parallel=True) == dict(quantization="int8-matmul")
    assert options_for(CIFAR["model_path"], revision=CIFAR["revision"]) == dict(int8_convolutions="denoiser")


def test_there_are_no_options_for_a_quantized_or_a_sharded_model(folder, tmp_path):
    with pytest.raises(RequestError, match="loaded with quantization already"):
        options_for("demo", quantization="int8")
    with pytest.raises(RequestError, match="sharded weights rule out quantization"):
        options_for(folder("flux"), tp_size=2)
    file = write_quantized(tmp_path / "x.sft", own_pipeline(folder("flux")).transformer.state_dict(), "rotated-int8")
    with pytest.raises(RequestError, match="weights of the transformer are quantized already"):
        options_for(folder("flux"), transformer_weights_path=file)


def test_leaving_out_a_planted_outlier_removes_most_of_the_error(with_outlier):
    with load(with_outlier) as engine:
        sets, exact = proposed(engine), latent(engine)
    assert matches_any(OUTLIER, sets[0])
    errors = []
    for ignored in (None, sets[0]):
        with load(with_outlier, quantization="int8-matmul", quantization_ignored_layers=ignored) as engine:
            errors.append(float((latent(engine) - exact).square().sum()))
    assert errors[1] < errors[0] / 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(dit_layerwise_offload=True, dit_cpu_offload=True),
        dict(enable_torch_compile=True),
        dict(performance_mode="speed"),
    ],
    ids=str,
)
def test_measuring_leaves_the_model_and_other_jobs_as_they_were(options, with_outlier, tmp_path):
    lora = dict(lora_path=write_lora(tmp_path / "lora.safetensors", own_pipeline(with_outlier), 1))
    options = options | lora | dict(warmup_request=dict(diffusers_kwargs=tiny.CALLS["flux"]))
    options["batching_max_size"] = 1  # a shared batch would round differently
    with torch.compiler.set_stance("force_eager"), load(with_outlier, **options) as engine:
        expected = made(engine, "flux")
        before = state_of(engine._model.pipeline.transformer)
        with blocked(engine):
            other, measurement = engine.submit(seed=1, diffusers_kwargs=tiny.CALLS["flux"]), measuring(engine)
        assert matches_any(OUTLIER, measurement.result()[0])
        assert same(arrays(other.result()), expected)
        assert same(made(engine, "flux"), expected)
        assert state_of(engine._model.pipeline.transformer) == before


@pytest.mark.gpu
@pytest.mark.real_gpu("the simulation does not reach into a backward pass")
def test_an_offloaded_denoiser_is_measured_on_a_gpu(with_outlier, cuda):
    with Engine.from_pretrained(with_outlier, device="cuda", dit_layerwise_offload=True) as engine:
        assert matches_any(OUTLIER, proposed(engine)[0])


@pytest.mark.parametrize(("family", "steps", "calls"), [("flux", 1, 1), ("sd", 4, 1), ("wan22", 30, 4)])
def test_a_few_calls_are_measured_with_every_layer(family, steps, calls, folder, monkeypatch):
    def counted(call, layers):
        found = measure(call, layers)
        assert found.errors.keys() == layers.keys()
        measured.append(found)
        return found

    measure, measured = int8.measure_sensitivity, []
    monkeypatch.setattr(int8, "measure_sensitivity", counted)
    with load(folder(family)) as engine:
        proposed(engine, family, steps)
        assert len(measured) == calls
        assert sum(engine.stats()["batch_sizes"].values()) < steps


def test_a_denoiser_with_no_backward_pass_is_refused_and_left_as_it_was(with_outlier, monkeypatch):
    stock = diffusers.models.activations.GELU.gelu
    monkeypatch.setattr(diffusers.models.activations.GELU, "gelu", lambda self, x: stock(self, x).igamma(x.abs()))
    with load(with_outlier) as engine:
        before = state_of(engine._model.pipeline.transformer)
        with pytest.raises(RequestError, match=r"cannot run backward.*igamma"):
            proposed(engine, steps=1)
        assert state_of(engine._model.pipeline.transformer) == before


def test_sets_are_nested_and_within_their_share_and_need_layers_that_stand_out():
    costs = {str(number): 1 for number in range(20)}
    assert choose_layers(costs, costs) == []
    assert choose_layers(costs | {"3": 2}, costs) == []
    assert choose_layers(costs | {"3": 100}, costs) == [["3"]]
    assert choose_layers(costs | {"3": 100, "4": 90, "5": 80}, costs) == [["3", "4"], ["3", "4", "5"]]


def test_measuring_holds_one_block_at_a_time_and_enters_its_hooks_again(monkeypatch):
    def tracked(call, layers):
        with MemoryPeak() as memory:
            found = measure(call, layers)
        peaks.append(memory.peak)
        return found

    measure, peaks, entered = int8.measure_sensitivity, [], []
    monkeypatch.setattr(int8, "measure_sensitivity", tracked)
    with load(ROOT / "benchmarks/scenes-flux") as engine:
        call = dict(height=64, width=64, max_sequence_length=8, num_inference_steps=1)
        work = functools.partial(sensitive_layers, engine.processor.admit(QUICK | call))
        block = engine._model.pipeline.transformer.single_transformer_blocks[3]
        block.register_forward_pre_hook(lambda *_: entered.append(True))  # as offload does
        sets = engine.submit_work(work).result()
        assert len(entered) == 2
        monkeypatch.setattr("impasto.tune.sensitivity._recomputed", lambda block: block.forward)
        assert engine.submit_work(work).result() == sets != []
    assert peaks[0] < peaks[1] / 4  # it has 16 blocks


class MemoryPeak(TorchDispatchMode):
    """Tracks the most memory that the outputs of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        for tensor in () if operator.is_view else tensors_in(output):
            self._sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return output
