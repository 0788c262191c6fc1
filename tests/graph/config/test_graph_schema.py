"""Loading, validating and planning graphs. No graph is started."""

import json
import os
import re
import subprocess
import sys
from typing import ClassVar

import pytest
import yaml

from impasto import GraphConfig, RequestError
from impasto.graph import StageConfig, load_config, stage
from impasto.graph.builtin import ARCHITECTURES, BUILTINS
from impasto.graph.config.plan import make_plan
from impasto.graph.hooks import import_hook

import graph_stages
from graph_kit import node
from helpers import ROOT


@pytest.fixture
def quota(monkeypatch, tmp_path):
    """Fake nine cores, and return the cgroup file in which a container's CPU quota can be set."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(9), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("impasto.runtime.host._CPU_QUOTA", file := tmp_path / "cpu.max")
    file.write_text("max 100000\n")
    return file


def memory_fraction(fraction):
    return {"resources": {"total_gpu_memory_fraction": fraction}}


def chain(a=None, b=None, **fields):
    return {"stages": [node("a", next="b") | (a or {}), node("b") | (b or {})], **fields}


def stages(*listed, **fields):
    return {"stages": list(listed), **fields}


JOIN = {"wait_for": ["b", "c"], "merge_fn": "merge"}
INVALID_GRAPHS = {
    "a -> b -> a is a cycle": stages(node("a", next="b"), node("b", next=["a", "c"]), node("c")),
    "a -> b -> a is a cycle; remove": chain(b={"stream_to": ["a"]}),
    "a -> a is a cycle; no stage is terminal": stages(node("a", next="a")),
    "c is unreachable from a": stages(node("a", next="b"), node("b"), node("c")),
    "a is unreachable from b": chain(entry_stage="b"),
    "stages.a: next is empty": chain({"next": []}),
    "stages.a: has both next and terminal": chain({"terminal": True}),
    "stages.b: has neither": chain(b={"terminal": False}),
    "stages.a.next: there is no stage bb; did you mean b": chain({"next": "bb"}),
    "stages.a.next: lists b twice": chain({"next": ["b", "b"]}),
    "stages.a.stream_to: there is no stage z": chain({"stream_to": ["z"]}),
    "entry_stage: there is no stage z": chain(entry_stage="z"),
    "runtime_overrides: there is no stage z": chain(runtime_overrides={"z": {}}),
    "two stages are named a": stages(node("a"), node("a")),
    "at least one stage": stages(),
    "stages.d.wait_for: c never sends to d": stages(
        node("a", next=["b", "c"]), node("b", next="d"), node("c"), node("d", **JOIN)
    ),
    "a sends to d, which does not wait for it": stages(
        node("a", next=["b", "c", "d"]), node("b", next="d"), node("c", next="d"), node("d", **JOIN)
    ),
    "stages.c: gets a payload from each of a, b": stages(node("a", next=["b", "c"]), node("b", next="c"), node("c")),
    "stages.b: gets chunks from a but never a payload": stages(node("a", stream_to=["b"]), node("b")),
    "wait_for needs a merge_fn": chain(b={"wait_for": ["a"]}),
    "merge_fn needs wait_for": chain(b={"merge_fn": "m.f"}),
    "wait_for_fn needs wait_for": chain(b={"wait_for_fn": "m.f"}),
    "stream_done_to_fn needs stream_to": chain({"stream_done_to_fn": "m.f"}),
    "stages.b: is terminal, so route_fn": chain(b={"route_fn": "m.f"}),
    "project_payload names z": chain({"project_payload": {"z": "m.f"}}),
    "stages.a.factory: 'f' is not an import path": chain({"factory": "f"}),
    "cannot import <lambda>|cannot import .*lambda": chain({"factory": lambda: None}),
    "stages.a.factory_args: a set cannot": chain({"factory_args": {"x": {1}}}),
    "stages.a.relay.credits: should be greater": chain({"relay": {"credits": 0}}),
    "stages.a.relay.credits: must be a number": chain({"relay": {"credits": True}}),
    "stages.a.relay.slot_size_mb": chain({"relay": {"slot_size_mb": -1}}),
    "stages.a.relay: rank 2 is outside a world_size of 2; ranks": chain({"relay": {"rank": 2, "world_size": 2}}),
    "stages.a.relay: rank 5 is outside": chain({"relay": {"rank": 5}}),
    "stages.a.relay.device": chain({"relay": {"device": "tape"}}),
    "relay_backend: should be 'shm'": chain(relay_backend="tcp"),
    "stages.a.gpu: should be greater": chain({"gpu": -1}),
    "stages.a: tp_size is 2 and parallelism.tp is 4": chain({"tp_size": 2, "parallelism": {"tp": 4}}),
    "stages.a: gpu is 0, but tp_size is 2": chain({"tp_size": 2, "gpu": 0}),
    "stages.a.process: .* cannot share one with b": chain({"tp_size": 2}, {"process": "a"}),
    "runtime sets video_fps with no runtime_arg_map": chain({"runtime": {"video_fps": 2}}),
    "stages.a.runtime.max_seq_len": chain({"runtime": {"max_seq_len": 0}}),
    "stages.a.runtime_arg_map.fps": chain({"runtime_arg_map": {"fps": "rate"}}),
    "stages.a.runtime.resources.total_gpu_memory_fraction": chain({"runtime": memory_fraction(1.5)}),
    "static: should be less than 1": chain({"runtime": {"sglang_server_args": {"mem_fraction_static": 1}}}),
    "^stage: no such key; did you mean stages": {"stage": []},
    "stages.a.nxt: no such key; did you mean next": chain({"nxt": None}),
    "stages.a.relay.credit: no such key; did you mean credits": chain({"relay": {"credit": 1}}),
    "stages.a.runtime.resources.memory: no such key": chain({"runtime": {"resources": {"memory": 1}}}),
    "placement.max: no such key": chain(placement={"max": 1}),
    "endpoints.path: no such key": chain(endpoints={"path": "x"}),
    "capabilities.inputs.0: should be 'text'": chain(capabilities={"inputs": ["smell"]}),
    "config_cls: there is no config Nothing": chain(config_cls="Nothing"),
    "two stages or more": chain(fused_stages=[["a"]]),
    "adjacent in stages, and in that order": chain(fused_stages=[["b", "a"]]),
    "a is listed twice": chain(fused_stages=[["a", "b"], ["a", "b"]]),
    "a must send to b alone": chain({"route_fn": "m.f"}, fused_stages=[["a", "b"]]),
    "b has fan-in": chain(b={"wait_for": ["a"], "merge_fn": "m.f"}, fused_stages=[["a", "b"]]),
    "b is tensor-parallel": chain(b={"tp_size": 2}, fused_stages=[["a", "b"]]),
    r"they are on GPUs \[0, 1\]": chain({"gpu": 0}, {"gpu": 1}, fused_stages=[["a", "b"]]),
    r"GPU 1 is overbooked: a 0.6 \+ b 0.5 = 1.1": chain(
        {"gpu": [0, 1], "tp_size": 2, "runtime": memory_fraction(0.6)}, {"gpu": 1, "runtime": memory_fraction(0.5)}
    ),
    "over the limit of 0.5": chain(
        {"gpu": 0, "runtime": memory_fraction(0.6)}, placement={"max_total_gpu_memory_fraction_per_gpu": 0.5}
    ),
    "a, b share GPU 0 .* give b a": chain({"gpu": 0, "runtime": memory_fraction(0.5)}, {"gpu": 0}),
    "placement_policy: refused the plan: mine puts b on GPU 1": chain(
        b={"gpu": 1}, name="mine", placement_policy="graph_stages.no_gpu_one"
    ),
}


@pytest.mark.parametrize("message", INVALID_GRAPHS)
def test_a_bad_graph_is_refused_by_name(message):
    with pytest.raises(RequestError, match=message) as caught:
        make_plan(load_config(INVALID_GRAPHS[message]))
    assert "\n" not in str(caught.value)


def test_defaults():
    config = load_config(chain(model_path="org/model"))
    assert (config.name, config.entry_stage, config.relay_backend) == ("org/model", "a", "shm")
    first = config.stages[0]
    assert (first.process, first.tp_size, first.relay.slot_size_mb, first.relay.credits) == ("a", 1, 512, 2)


def test_yaml_json_and_python_agree_and_survive_a_round_trip(tmp_path):
    values = chain({"parallelism": {"tp": 2}}, capabilities={"inputs": ["text", "audio"], "voices": ["amy"]})
    (tmp_path / "g.yaml").write_text(yaml.safe_dump(values))
    (tmp_path / "g.json").write_text(json.dumps(values))
    listed = [StageConfig(**stage | {"factory": graph_stages.step}) for stage in values["stages"]]
    config = GraphConfig(stages=listed, capabilities=values["capabilities"])
    assert config.stages[0].tp_size == 2
    assert config.capabilities.inputs == {"text", "audio"}
    for source in (tmp_path / "g.yaml", str(tmp_path / "g.json"), json.loads(json.dumps(config.to_dict())), config):
        assert load_config(source).to_dict() == config.to_dict()


def test_cores_go_by_weight_within_a_containers_quota(quota):
    def threads(graph, **overrides):
        return {process.name: process.threads for process in make_plan(load_config(graph, **overrides)).processes}

    assert threads("voice") == {"chat": 5, "listen": 2, "speak": 2}
    assert threads(chain(env_defaults={"OMP_NUM_THREADS": 7})) == {"a": 7, "b": 7}
    quota.write_text("350000 100000\n")
    assert threads(chain()) == {"a": 2, "b": 2}


def test_a_variable_may_be_written_as_yamls_false():
    config = load_config(chain(env_defaults=yaml.safe_load("TOKENIZERS_PARALLELISM: false")))
    assert config.env_defaults == {"TOKENIZERS_PARALLELISM": "false"}


def test_the_plan_follows_process_names_fusing_and_ranks(quota):
    config = stages(
        node("a", next="b", gpu=0, runtime=memory_fraction(0.1), process="front"),
        node("b", next="c", gpu=0, runtime=memory_fraction(0.2), process="other"),
        node("c", next="d", gpu=[0, 1], tp_size=2, runtime=memory_fraction(0.7)),
        node("d", next="e", process="back"),
        node("e", process="back", relay={"rank": 5, "world_size": 8, "device": "cuda:1"}),
        fused_stages=[["a", "b"]],
        relay_backend="nccl",
    )
    plan = make_plan(load_config(config))
    assert [(p.name, p.stages, p.gpus, p.threads) for p in plan.processes] == [
        ("front", ["a", "b"], {0: 0.3}, 3),
        ("c[0]", ["c"], {0: 0.7}, 2),
        ("c[1]", ["c"], {1: 0.7}, 2),
        ("back", ["d", "e"], {}, 2),
    ]
    assert plan.gpus == {0: 1.0, 1: 0.7}
    relays = [(stage.relay.rank, stage.relay.world_size, stage.relay.device) for stage in plan.stages.values()]
    assert relays == [(0, 4, "cuda:0"), (0, 4, "cuda:0"), (1, 4, "cuda:0"), (3, 4, "cpu"), (5, 8, "cuda:1")]


def test_a_gpu_may_be_shared_without_fractions_in_one_process_or_if_placement_allows():
    assert len(make_plan(load_config(chain({"gpu": 0}, {"gpu": 0, "process": "a"}))).processes) == 1
    loose = {"require_memory_fraction_for_colocation": False}
    assert len(make_plan(load_config(chain({"gpu": 0}, {"gpu": 0}), placement=loose)).processes) == 2


class Macaw(GraphConfig):
    architecture = "MacawForTests"
    architecture_aliases = ("macaw_for_tests",)
    roles: ClassVar = {"thinker": "a", "talker": "b"}
    pitch: int = 1

    def build(self):
        capabilities = {"outputs": ["audio"], "takes_uploaded_voices": True}
        return chain({"factory_args": {"pitch": self.pitch}}, capabilities=capabilities)

    def tensor_parallel_args(self, stage):
        return {"custom_all_reduce": False}


@pytest.mark.parametrize("settings", [{"architectures": ["MacawForTests"]}, {"model_type": "macaw_for_tests"}])
def test_a_checkpoint_picks_its_config(settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    for config in (load_config(tmp_path, pitch=3), load_config({"model_path": tmp_path, "pitch": 3})):
        assert type(config) is Macaw
        assert (config.model_path, config.stages[0].factory_args) == (str(tmp_path), {"pitch": 3})
        assert config.capabilities.takes_uploaded_voices
    again = load_config(config.to_dict())
    assert (type(again), again.config_cls, again) == (Macaw, "test_graph_schema.Macaw", config)
    assert load_config({"config_cls": "Macaw"}).to_dict()["config_cls"] == "Macaw"
    assert Macaw(pitch=3).stages == config.stages
    assert load_config(chain(config_cls="Macaw")).capabilities == config.capabilities


def test_an_unknown_architecture_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Newt"]}')
    with pytest.raises(RequestError, match=r"architecture \(Newt\)"):
        load_config(tmp_path)


def test_roles_take_overrides():
    overrides = {"thinker_gpu": [0, 1], "thinker_memory_fraction": 0.7, "thinker_encoder_mem_reserve": 0.2}
    plan = make_plan(load_config(Macaw, talker_gpu=1, b_memory_fraction=0.25, **overrides))
    assert plan.gpus == {0: 0.7, 1: 0.95}
    assert plan.stages["a"].static_fraction == 0.5
    assert plan.stages["a"].arguments == {"pitch": 1, "custom_all_reduce": False}
    assert plan.stages["b"].arguments == {"name": "b"}


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        (Macaw, {"talkr_gpu": 1}, "did you mean talker_gpu"),
        (Macaw, {"talker_memory_fraction": 2}, "^talker_memory_fraction: should be less"),
        (Macaw, {"a_mem_fraction_static": 0.1, "a_encoder_mem_reserve": 0.2}, "leaves nothing"),
        (Macaw(), {"pitch": 2}, "pitch: cannot apply, as the stages are already listed"),
        ("nothing", {}, "there is no graph nothing"),
        ("nothing.yaml", {}, "cannot read nothing.yaml"),
    ],
)
def test_a_bad_source_or_override_is_refused(source, overrides, message):
    with pytest.raises(RequestError, match=message):
        load_config(source, **overrides)


def test_the_table_of_built_in_graphs_agrees_with_their_classes():
    for name, path in BUILTINS.items():
        cls = import_hook(path, "config_cls")
        architectures = {architecture for architecture, graph in ARCHITECTURES.items() if graph == name}
        assert architectures == {cls.architecture, *cls.architecture_aliases} - {None}


def test_the_decorator_refuses_bad_numbers():
    with pytest.raises(RequestError, match="batch: must be a whole number"):
        stage(batch=0)


def test_check_plans_for_absent_gpus_and_calls_no_factory(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    config = stages(node("a", "crashing", next="b", gpu=[6, 7], tp_size=2, runtime=memory_fraction(0.5)), node("b"))
    (tmp_path / "g.yaml").write_text(yaml.safe_dump(config))
    done = cli("graph", "check", "g.yaml", "--b-gpu", "7", "--b-memory-fraction=0.25", "--relay-backend", "nixl")
    assert done.status == 0
    assert re.search(r"a\[1\] +a +GPU 7 \(0.5\)", done.out)
    assert "GPU 7: 0.75 of 1 booked" in done.out
    assert "note: relay_backend: nixl is not installed" in done.out
    done = cli("graph", "check", "g.yaml", "--b-gpu", "7", "--b-memory-fraction", "0.75")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "GPU 7 is overbooked: a 0.5 + b 0.75" in done.err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (stages(node("a", "absent")), "stages.a.factory: cannot import graph_stages.absent"),
        (chain({"route_fn": "absent.f"}), "stages.a.route_fn: cannot import"),
        (chain({"route_fn": "graph_stages.merge"}), "route_fn: is called with (request_id, output), but takes"),
        (chain({"project_payload": {"b": "graph_stages.by_route"}}), "project_payload: is called with (payload)"),
        (stages(node("a", "mark_left")), "takes a payload, so it is a stage"),
        (chain(terminal_stages_fn="absent.f"), "terminal_stages_fn: cannot import"),
        (stages(node("a", "sized", {"sise": 1})), "takes no sise; did you mean size?"),
        (stages(node("a", "report")), "needs model_path"),
        (stages(node("a", runtime=memory_fraction(0.5))), "but no gpu"),
        (stages(node("a", runtime={"sglang_server_args": {"mem_fraction_static": 0.5}})), "takes no mem_fraction"),
    ],
)
def test_check_finds_hooks_and_arguments_that_would_not_work(config, message, cli, tmp_path):
    (tmp_path / "g.json").write_text(json.dumps(config))
    done = cli("graph", "check", "g.json")
    assert done.status == 2
    assert message in done.err


def test_show_draws_every_edge(cli):
    file = ROOT / "examples/graph/words.yaml"
    assert "split  [process split]\n  ├~~> shout  (stream)\n  └──> shout\n" in cli("graph", "show", file).out
    assert 's0 -.->|"stream"| s1\n  s0 --> s1\n' in cli("graph", "show", file, "--mermaid").out


def test_check_needs_no_torch():
    code = "import sys; from impasto.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "graph", "check", ROOT / "examples/graph/words.yaml"], check=True)


def test_each_graph_file_imports_hooks_from_its_own_folder(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "my_policy.py").write_text(f"def veto(config, plan):\n    raise ValueError('{name}')")
        (tmp_path / name / "g.json").write_text(json.dumps(chain(placement_policy="my_policy:veto")))
        with pytest.raises(RequestError, match=f"refused the plan: {name}"):
            make_plan(load_config(tmp_path / name / "g.json"))
