"""Tests of broken or limited devices: the model runs, or a one-line error gives the cause and the remedy."""

import diffusers
import pytest
import torch

from impasto import Engine, GenerationError, ModelError, RequestError
from impasto.models import devices
from impasto.models.memory.offload import Sleep

import tiny
from gpu_simulator import cuda_api
from helpers import GENERATE, PROMPT, QUICK, arrays, error_line, on_device, psnr
from loading import load

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

# The errors are torch's own messages.
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
NO_DRIVER = "CUDA unknown error - this may be due to an incorrectly set up environment"
NO_FLOAT64 = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
NO_COMPLEX128 = "Trying to convert ComplexDouble to the MPS backend but it does not have support for that dtype."
NO_OPERATOR = "The operator 'aten::_linalg_solve_ex.result' is not currently implemented for the MPS device."
NO_MEMORY = [
    "MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 384.00 KiB, max allowed: 18.13 GiB).",
    "Invalid buffer size: 11.25 GB",
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture
def failing_driver(monkeypatch):
    """Torch counts a GPU, and then cannot start CUDA."""

    def install(text):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "_initialized", False)
        monkeypatch.setattr(torch._C, "_cuda_init", raising(RuntimeError(text)), raising=False)

    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        pytest.skip("needs a torch that is built for CUDA, and no GPU")
    return install


@pytest.mark.parametrize(
    "words", [["info", "demo"], ["generate", "demo", "--prompt", PROMPT], ["info", "demo", "--device", "cuda"]]
)
def test_an_old_driver_is_named_with_both_versions(words, failing_driver, cli, no_weights):
    failing_driver(OLD_DRIVER)
    line = error_line(cli(*words))
    assert f"driver runs CUDA 12.4 at most, and this torch needs CUDA {torch.version.cuda}; update the driver" in line


@pytest.mark.parametrize(("text", "cause"), [(OLD_DRIVER, "CUDA 12.4 at most"), (NO_DRIVER, "CUDA unknown error")])
def test_beside_a_failing_driver_info_and_the_cpu_work(text, cause, failing_driver, cli):
    failing_driver(text)
    run = cli("info")
    assert (run.status, run.err) == (0, "")
    assert "picks none" in run.out and cause in run.out.partition("cuda:0 cannot be used")[2]
    assert cli(*GENERATE, "--prompt", PROMPT).status == 0


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_75 sm_86 sm_120 compute_120", (6, 1), False),
        ("sm_50 sm_86 sm_90a", (12, 0), False),
        ("sm_86", (8, 0), False),
        ("sm_86", (8, 9), True),
        ("sm_90a", (9, 0), True),
        ("sm_90 compute_90", (12, 0), True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(built, capability, runs, monkeypatch):
    answers = dict(device_count=1, init=None, get_arch_list=built.split(), get_device_capability=capability)
    for name, answer in (answers | dict(get_device_name="GeForce")).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if runs:
        assert devices.choose_device("auto") == cuda_api.GPU
    else:
        with pytest.raises(RequestError, match="no kernels for the GeForce, of capability {}.{}".format(*capability)):
            devices.choose_device("auto")


@pytest.mark.parametrize("text", NO_MEMORY)
def test_each_allocator_is_understood_at_load_in_a_run_and_on_waking(text, monkeypatch):
    with load("demo") as engine:
        engine._model.denoisers[0].proj_out.register_forward_pre_hook(raising(RuntimeError(text)))
        with pytest.raises(GenerationError, match="ran out of memory"):
            engine.generate(**QUICK)
        engine.sleep()
        monkeypatch.setattr(Sleep, "wake", raising(RuntimeError(text)))
        with pytest.raises(ModelError, match="no longer fit"):
            engine.wake_up()
    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "to", raising(RuntimeError(text)))
    with pytest.raises(ModelError, match="does not fit"):
        load("demo")
    monkeypatch.setattr(diffusers.FluxPipeline, "from_pretrained", raising(RuntimeError(text)))
    with pytest.raises(ModelError, match="memory ran out"):
        load("demo")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (TypeError(NO_FLOAT64), "float64, which MPS lacks; use --device cpu"),
        (TypeError(NO_COMPLEX128), "float64, which MPS lacks; use --device cpu"),
        (NotImplementedError(NO_OPERATOR), "lacks the operator aten::_linalg_solve_ex.result; set PYTORCH_ENABLE_MPS"),
    ],
)
def test_what_mps_lacks_is_not_blamed_on_the_size_or_the_files(error, message, monkeypatch):
    with load("demo") as engine:
        engine._model.denoisers[0].proj_out.register_forward_pre_hook(raising(error))
        with pytest.raises(GenerationError, match=message):
            engine.generate(**QUICK, height=32)
    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "to", raising(error))
    with pytest.raises(ModelError, match=message):
        load("demo")


@pytest.mark.gpu
def test_a_gpu_that_others_have_filled_is_not_a_traceback(simulated_gpu, monkeypatch):
    for name in ("mem_get_info", "set_device"):  # the first calls that need a context
        monkeypatch.setattr(torch.cuda, name, raising(torch.AcceleratorError("CUDA error: out of memory")))
    with pytest.raises(ModelError, match=r"memory ran out|does not fit"):
        Engine.from_pretrained("demo", device="cuda")


@pytest.fixture
def like_mps(simulated_gpu, monkeypatch):
    """The simulated GPU has no float64, and both diffusers and the engine know it."""
    simulated_gpu.has_float64 = False
    monkeypatch.setattr(devices, "WITHOUT_FLOAT64", ("cuda",))
    monkeypatch.setitem(diffusers.utils.torch_utils._DTYPE_UNSUPPORTED_DEVICES, torch.float64, {"cuda"})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def on_the_gpu(family, folder):
    with Engine.from_pretrained(folder(family), device="cuda", dit_precision="fp32") as ours:
        return ours.generate(seed=1, diffusers_kwargs=on_device(tiny.ALL_CALLS[family], "cuda"))


@pytest.mark.gpu
def test_a_pipeline_that_needs_float64_is_told_where_it_runs(like_mps, folder):
    with pytest.raises(GenerationError, match="computes in float64, which MPS lacks; use --device cpu"):
        on_the_gpu("longcat-edit", folder)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [family for family in tiny.ALL_CALLS if family != "longcat-edit"])
def test_without_float64_a_family_agrees_with_the_cpu(family, like_mps, simulated_gpu, folder, engine):
    simulated_gpu.seed_mask = 0  # GLM samples its tokens on the device
    expected = engine(family).generate(seed=1, diffusers_kwargs=tiny.ALL_CALLS[family])
    assert psnr(arrays(on_the_gpu(family, folder))[0], arrays(expected)[0]) > 50
