"""Reading a --models file: what each model is given, and the error for each mistake."""

import pytest
import yaml

from helpers import ROOT, error_line

WORDS = str(ROOT / "examples/graph/words.yaml")


@pytest.fixture
def read(cli, tmp_path, monkeypatch):
    """Return a function that runs the command on some models, up to where the server would start."""

    def run(models, *flags):
        started = []
        monkeypatch.setattr("impasto.server.main.serve", lambda *arguments: started.extend(arguments))
        text = models if isinstance(models, str) else yaml.safe_dump({"models": models}, sort_keys=False)
        (tmp_path / "models.yaml").write_text(text)
        result = cli("serve", "--models", "models.yaml", *flags)
        if started:
            result.options, result.specs = started[0], {spec.name: spec for spec in started[1]}
        return result

    return run


def test_a_flag_is_a_default_for_each_model_that_takes_it(read):
    models = {
        "plain": "demo",
        "own": {"model-path": "demo", "num_inference_steps": 3, "dp_size": 2, "max_steps": None, "lora_path": "b.bin"},
        "words": {"graph": WORDS, "max_queue_size": 5},
        "split": {"graph": "diffusion", "model_path": "demo", "guidance_scale": 2},
    }
    flags = ["--device", "cpu", "--num-inference-steps", 8, "--max-replicas", 3, "--max-steps", 9, "--port", 1234]
    run = read(models, *flags, "--max-queue-size", 7, "--lora-path", "a.bin", "--lora-scale", 0.5)
    assert list(run.specs) == list(models) and run.options.port == 1234
    plain, own, words, split = run.specs.values()
    assert [spec.options.replicas for spec in (plain, own, words, split)] == [(1, 3), (2, 2), (1, 1), (1, 1)]
    assert [spec.options.max_queue_size for spec in (plain, own, words, split)] == [7, 7, 5, 7]
    assert [spec.options.max_steps for spec in (plain, own, words, split)] == [9, 1000, 1000, 9]
    loads = [spec.settings["options"] for spec in (plain, own, split)]
    assert [(load["device"], load["num_inference_steps"]) for load in loads] == [("cpu", 8), ("cpu", 3), ("cpu", 8)]
    assert [(load["lora_path"], load.get("lora_scale")) for load in loads[:2]] == [
        (["a.bin"], [0.5]),
        (["b.bin"], None),
    ]
    assert split.settings["overrides"]["options"]["guidance_scale"] == 2 and words.settings["overrides"] == {}


@pytest.mark.parametrize(
    ("entry", "flags", "replicas", "delay"),
    [
        ({"min_replicas": 2}, ["--max-replicas", 4], (2, 4), None),
        ({"scale_down_delay": 9}, ["--max-replicas", 4], (1, 4), 9),
        ({"max_replicas": 3}, ["--min-replicas", 2, "--max-replicas", 4, "--scale-down-delay", 5], (2, 3), 5),
        ({"max_replicas": 3}, ["--dp-size", 2], (1, 3), None),
        ({"max_replicas": None}, ["--min-replicas", 2, "--max-replicas", 4], (1, 1), None),
        ({"dp_size": 2}, ["--max-replicas", 4, "--scale-down-delay", 5], (2, 2), None),
        ({"ray_address": None}, ["--ray-address", "auto", "--ray-cpus", 2], (1, 1), None),
    ],
)
def test_a_model_keeps_the_replica_flags_that_agree_with_its_own(read, entry, flags, replicas, delay):
    options = read({"a": {"model_path": "demo"} | entry}, *flags).specs["a"].options
    assert (options.replicas, options.scale_down_delay) == (replicas, delay)


def test_models_share_options_through_an_anchor(read):
    models = "models:\n  a: {<<: *shared}\n  b: {<<: *shared, height: 32}"
    specs = read("x-shared: &shared {model_path: demo, height: 64}\n" + models).specs
    assert [spec.settings["options"]["height"] for spec in specs.values()] == [64, 32]
    assert "call it x-shared" in error_line(read("shared: &shared {model_path: demo}\n" + models))


def test_plans_are_a_map_or_a_list(read):
    plans = {"a": {"low": "low.json", "high": "exact"}, "b": ["low=low.json", "high=exact"]}
    run = read({name: {"model_path": "demo", "plan": plan} for name, plan in plans.items()})
    assert [spec.settings["plans"] for spec in run.specs.values()] == [plans["a"]] * 2


def test_a_config_file_may_name_the_models_file_and_give_defaults(read, cli, tmp_path):
    read({"a": "demo"})
    (tmp_path / "server.yaml").write_text("models: models.yaml\nport: 1234\nmax-steps: 0")
    assert "--max-steps:" in error_line(cli("serve", "--config", "server.yaml"))
    assert cli("serve", "--config", "server.yaml", "--max-steps", 9).status == 0
    assert "give that with --models" in error_line(cli("serve", "--config", "models.yaml"))


@pytest.mark.parametrize(
    ("models", "flags", "expected"),
    [
        ({"a": {"model_path": "demo", "guidance_scal": 2}}, [], "models.a.guidance_scal: no such option; did you mean"),
        ({"a": {"model_path": "demo", "height": "tall"}}, [], "models.a.height: "),
        ({"a": {"model_path": "demo", "steps": 4}}, [], "models.a.steps: no such option; use num_inference_steps"),
        ({"a": {"model_path": "demo", "size": "64x64"}}, [], "models.a.size: no such option; use width and height"),
        ({"a": {"model_path": "demo", "replicas": 2}}, [], "models.a.replicas: no such option; use dp_size"),
        ({"a": {"model_path": "demo", "sampling": {"width": 64}}}, [], "options are not grouped"),
        ({"a": {"height": 64}}, [], "models.a.model_path: is required"),
        ({"a": None}, [], "models.a: should be a map of options"),
        ({"a": {"model_path": "demo", "model-path": "demo"}}, [], "models.a.model_path: is set twice"),
        ({"a": {"model_path": "demo", "port": 1}}, [], "models.a.port: is for the whole server; give it as --port"),
        ({"a": {"graph": WORDS, "max_body_mb": 1}}, [], "models.a.max_body_mb: is for the whole server"),
        ({"a": {"model_path": "demo", "served_model_name": "b"}}, [], "models.a.served_model_name: "),
        ({"a": {"model_path": "demo", "plan": {"low": None}}}, [], "models.a.plan: should be NAME=FILE"),
        ({"a": {"model_path": "demo", "worker_python": "gone"}}, [], "models.a.worker_python: cannot run gone"),
        ({"a": {"model_path": "demo", "dp_size": 2, "num_gpus": 3}}, [], "models.a.num_gpus: "),
        ({"a": {"model_path": "demo", "model_alias": "b"}, "b": "demo"}, [], "models.a.model_alias: b is already"),
        ({key: {"model_path": "demo", "model_alias": "c"} for key in "ab"}, [], "models.b.model_alias: c is already"),
        ({"a": {"graph": "gone.yaml"}}, [], "models.a.graph: "),
        ({"a": {"graph": "voice", "speech_to_txt": "x"}}, [], "models.a.speech_to_txt: no such option; did you mean"),
        ({"a": {"graph": WORDS, "max_steps": 3}}, [], "models.a.max_steps: is for a diffusion model"),
        ({"a": {"graph": WORDS}}, ["--device", "cpu"], "--device: is for a diffusion model"),
        ({"a": "demo"}, ["demo"], "--model-path: is for one model"),
        ({"a": "demo"}, ["--graph", "voice"], "--graph: is for one model"),
        ({"a": "demo"}, ["--model-alias", "b"], "--model-alias: is for one model"),
        ({"a": "demo"}, ["--models", "gone.yaml"], "--models: cannot read gone.yaml"),
        ({}, [], "--models: models.yaml should map each model's name"),
        ("models: {a: demo, a: demo}", [], "it sets 'a' twice"),
        ("models: {1.10: demo}", [], "names a model 1.1; write its name as text"),
        ("models: {a: demo}\nport: 1", [], "sets port beside `models`"),
    ],
)
def test_a_mistake_names_its_model_and_key(read, models, flags, expected):
    run = read(models, *flags)
    assert expected in error_line(run) and run.status == 2


def test_a_peers_option_with_no_effect_gets_a_note_that_names_its_model(read):
    run = read({"a": {"model_path": "demo", "prompt": "hi"}})
    assert run.status == 0 and "note: models.a: prompt: no effect here" in run.err


def test_the_mistakes_of_all_models_are_listed_at_once(read):
    run = read({"a": {"model_path": "demo", "height": 0, "colour": 1}, "b": "demo", "c": {"graph": "nothing"}})
    places = sorted(line.split()[0] for line in run.err.splitlines()[1:])
    assert places == ["models.a.colour:", "models.a.height:", "models.c.graph:"]
