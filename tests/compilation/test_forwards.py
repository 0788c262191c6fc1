"""Compiled forwards on small modules: the cache of graphs, the check against stock, and compiling in the background."""

import importlib
import itertools
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
import torch._inductor.config

from impasto.compilation import background, compiler, forwards
from impasto.compilation.autotune import AutotuneResult, Tolerance, kernel_results
from impasto.compilation.example import Example, Modes
from impasto.compilation.forwards import CompileError, Compiler
from impasto.compilation.intercept import intercept_attention
from impasto.compilation.timing import timed, untimed
from impasto.models.lora.layers import Change, attach
from impasto.models.lora.updates import Dense

from loading import counting_build

pytestmark = pytest.mark.long

CPU = torch.device("cpu")
SOURCE = """
import torch

OFFSET = 0
FACTORS = {"all": (1.0, 1.0)}


def finish(x):
    return x


class Block(torch.nn.Module):
    shift = 0.0

    def __init__(self, scale=1.0, activation=torch.sin):
        super().__init__()
        self.linear, self.scale, self.activation = torch.nn.Linear(4, 4), scale, activation

    def forward(self, x, mask=None):
        x = finish(self.activation(self.linear(x))) * self.scale + OFFSET
        x = x * sum(FACTORS["all"]) + self.shift
        return x if mask is None else x * mask


class Attending(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


class InPlace(Block):
    def forward(self, x):
        return x.add_(self.linear(x))


class Branching(Block):
    def forward(self, x, mask=None):
        x = super().forward(x, mask)
        return x + 1 if x.sum() > 0 else x - 1
"""


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(background, "_WORKER", "traced_graphs")
    kernel_results(reset=True)
    with torch.no_grad():
        yield counts


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A model's own Python module. Each has a new name, since Dynamo never forgets a module."""
    name = f"own_blocks_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(name)


@pytest.fixture
def start():
    """Return a function that gives a module's compiled forward, and its compiler, as a new process would."""
    compilers = []

    def start(module, is_warm=False):
        compilers.append(Compiler("model", CPU, must_compile=False))
        compilers[-1].is_warming_up = not is_warm
        return compilers[-1].forwards([module], True, Tolerance())[module], compilers[-1]

    yield start
    for each in compilers:
        each.close()


def runs_compiled(forward, counts, *args):
    """Check a call against the stock module, and return whether it ran a graph."""
    before = counts["run"]
    torch.testing.assert_close(forward(*args), forward.module(*args))
    return counts["run"] > before


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_second_start_traces_nothing_and_uses_its_own_weights(code, start, counts):
    assert runs_compiled(start(code.Block())[0], counts, torch.randn(3, 4))
    assert runs_compiled(start(code.Block(), is_warm=True)[0], counts, torch.randn(7, 4))
    assert counts["built"] == 1


@pytest.mark.parametrize("change", ["number", "function", "global", "patch", "source", "dtype", "autocast"])
def test_a_stored_graph_is_not_used_after_a_change(change, code, start, counts):
    x = torch.randn(3, 4)
    start(code.Block())[0](x)
    if change == "global":
        code.OFFSET = 1
    elif change == "patch":
        code.finish = lambda x: -x
    elif change == "source":
        Path(code.__file__).write_text(SOURCE.replace("+ OFFSET", "+ OFFSET - 5"))
        importlib.reload(code)
    module = code.Block(**{"number": dict(scale=2.0), "function": dict(activation=torch.cos)}.get(change, {}))
    if change == "dtype":
        module, x = module.double(), x.double()
    with torch.autocast("cpu", enabled=change == "autocast"):
        assert runs_compiled(start(module)[0], counts, x)
        assert runs_compiled(start(module)[0], counts, x)
    assert counts["built"] == 2


@pytest.mark.parametrize("change", ["forward", "layer's forward", "constant", "table", "builtin"])
def test_a_stored_graph_is_not_used_by_a_program_that_patches_the_model(change, code, start, counts, monkeypatch):
    x = torch.randn(4, 4)
    start(code.Block())[0](x)
    patches = {
        "forward": (code.Block, "forward", code.Attending.forward),
        "layer's forward": (torch.nn.Linear, "forward", code.Attending.forward),
        "constant": (code.Block, "shift", 1.0),
        "table": (code, "FACTORS", {"all": (1.0, 2.0)}),
        "builtin": (torch.nn.functional, "linear", torch.addcmul),
    }
    monkeypatch.setattr(*patches[change])
    assert runs_compiled(start(code.Block())[0], counts, x) and counts["built"] == 2


def test_a_graph_outlasts_another_engines_interception_of_attention(code, start, counts, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", torch._C._nn.scaled_dot_product_attention)
    forward, x = start(code.Attending())[0], torch.randn(3, 4)
    forward(x)
    with intercept_attention():
        pass
    assert runs_compiled(forward, counts, x) and counts["built"] == 1


def test_a_graph_holds_no_weights_though_inductor_is_set_to_freeze_them(code, start, counts):
    with torch._inductor.config.patch(freezing=True):
        for _ in range(2):
            assert runs_compiled(start(code.Block())[0], counts, torch.randn(3, 4)) and counts["built"] == 1


def test_a_graph_whose_kernels_were_chosen_on_a_busy_machine_is_used_but_not_stored(code, start, counts):
    kernel_results()["product"] = AutotuneResult("product", was_busy=True)
    forward, x = start(code.Block())[0], torch.randn(3, 4)
    assert runs_compiled(forward, counts, x) and runs_compiled(forward, counts, x) and counts["built"] == 1
    assert forward.graphs.stored_forms is None
    kernel_results(reset=True)
    assert runs_compiled(start(code.Block())[0], counts, x) and counts["built"] == 2


def test_layers_with_loras_on_any_parameter_are_stored_and_sent_to_a_child(start, counts):
    module, x, scales = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), torch.randn(3, 4), {}
    for layer, name in itertools.product(module, ("weight", "bias")):
        attach(layer, name, "lora", Change(Dense(torch.randn_like(getattr(layer, name)))), scales)
    for _ in range(2):
        assert runs_compiled(start(module)[0], counts, x) and counts["built"] == 1
    scales["lora"] = torch.tensor(0.5)
    assert runs_compiled(start(module)[0], counts, x) and counts["built"] == 2
    assert type(Example.loads(Example(module, (x,), {}, True, Modes.current(CPU)).dumps()).module[1]) is type(module[1])


def test_the_check_does_not_write_to_an_argument_twice(code, start):
    module, x = code.InPlace(), torch.randn(3, 4)
    expected = module(x.clone())
    torch.testing.assert_close([start(module)[0](x), x], [expected, expected])


def test_a_graph_that_differs_is_neither_used_nor_stored(code, start, counts, monkeypatch, caplog):
    def skew(graph):
        next(node for node in graph.graph.nodes if node.target is torch.sin).target = torch.tanh
        graph.recompile()

    x = torch.randn(3, 4)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "rewrite", skew)
        forward, owner = start(code.Block())
        runs_compiled(forward, counts, x)
        assert not runs_compiled(forward, counts, x) and counts["built"] == 1
    assert "Block on 3 x 4 stays uncompiled: its output differs" in caplog.text
    assert owner.failures[0].report()["chosen"] == "stock"
    with pytest.raises(CompileError, match="differs"), owner.required():
        forward(x)
    assert runs_compiled(start(code.Block())[0], counts, x) and counts["built"] == 2


def test_new_forms_run_stock_until_a_child_has_compiled_them(code, start, counts, caplog):
    x, mask = torch.randn(3, 4), torch.rand(3, 1)
    (forward, owner), branching = start(code.Block()), code.Branching()
    broken = owner.forwards([branching], True, Tolerance())[branching]
    assert runs_compiled(forward, counts, x) and runs_compiled(broken, counts, x)
    owner.end_warm_up()
    built, code.OFFSET = counts["built"], 2  # the child must compile with this value, and not with the source's
    with pytest.raises(RuntimeError, match="size"):
        forward(x, mask[:2])
    assert not owner.pending  # a bad request compiles nothing
    with torch.inference_mode():
        calls = [(forward, counts, x * 2, mask), (forward, counts, x[:1]), (broken, counts, x, mask)]
        assert not any(runs_compiled(*call) for call in calls) and owner.pending == 3
        child = psutil.Process(wait_for_child(owner))
        wait_until(lambda: not owner.pending)
        assert [runs_compiled(*call) for call in calls] == [True, True, False]
        assert runs_compiled(start(forward.module, is_warm=True)[0], counts, x * 2, mask)
    assert counts["built"] == built and not owner.pending
    assert "Branching on 3 x 4 stays uncompiled" in caplog.text
    wait_until(lambda: not child.is_running())


def wait_for_child(owner):
    wait_until(lambda: owner.background._process)
    return owner.background._process.pid


def test_a_module_with_a_graph_break_keeps_the_warm_ups_graphs(code, start, counts):
    forward, owner = start(code.Branching())
    assert runs_compiled(forward, counts, x := torch.randn(3, 4))
    owner.end_warm_up()
    built = counts["built"]
    assert runs_compiled(forward, counts, x)
    runs_compiled(forward, counts, torch.randn(4, 3).T)  # torch.compile would trace again for these strides
    assert counts["built"] == built and forward.graphs.stored_forms is None


@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_compilation_that_ends_early_leaves_no_process(end, code, start, counts, caplog):
    forward, owner = start(code.Block(), is_warm=True)
    assert not runs_compiled(forward, counts, x := torch.randn(3, 4))
    child = psutil.Process(wait_for_child(owner))
    owner.close() if end == "close" else child.kill()
    wait_until(lambda: not (owner.pending or child.is_running()))
    assert not runs_compiled(forward, counts, x) and not owner.pending
    assert "the compiling process died (Killed)" in caplog.text


def test_an_older_torch_compiles_in_the_warm_up_only_and_says_so(code, start, counts, monkeypatch, caplog):
    monkeypatch.setattr(forwards, "CAN_STORE", False)
    forward, owner = start(code.Block())
    assert "cannot store compiled code" in caplog.text
    assert runs_compiled(forward, counts, x := torch.randn(3, 4))
    owner.end_warm_up()
    assert runs_compiled(forward, counts, x) and not runs_compiled(forward, counts, x, x) and not owner.pending
    assert "stays uncompiled: compiling ahead of time needs torch" in caplog.text


def test_an_example_carries_layouts_and_no_weights():
    module, x = torch.nn.Linear(512, 512), torch.randn(9, 512, 2)[1:, :, 0]
    data = Example(module, (x, x), {}, True, Modes.current(CPU)).dumps()
    assert len(data) < 4096
    copy, (first, second), *_ = Example.loads(data)
    assert first is second and (first.shape, first.stride(), first.storage_offset()) == ((8, 512), (1024, 2), 1024)
    assert type(copy.weight) is torch.nn.Parameter and copy.weight.data_ptr() == copy.bias.data_ptr()


def test_untimed_work_is_left_out_once_even_if_nested(monkeypatch):
    now = [0.0]

    def work():
        now[0] += 1
        with untimed():
            now[0] += 10
            with untimed():
                now[0] += 100

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert timed(work, CPU).seconds == pytest.approx(1)
