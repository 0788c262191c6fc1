"""How GPUs and files are assigned to replicas, and the flags that are refused."""

from types import SimpleNamespace

import pytest

from impasto import Engine
from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.server.options import ServeOptions
from impasto.server.pool.placement import one_replica, place_engine
from impasto.server.worker.diffusion.load import replica_gpu_options

from helpers import error_line


def test_on_ray_plans_are_sent_and_accelerator_files_are_only_made_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "impasto.server.pool.placement.connect", lambda address: SimpleNamespace(reserve=lambda *_: None)
    )
    monkeypatch.setattr("impasto.server.pool.placement.start_log", lambda level: None)
    for name in ("mine.py", "plan.json"):
        (tmp_path / name).touch()
    model = ModelOptions.parse({"model_path": "demo", "device": "cpu"})
    settings = {"options": {"accelerator_path": ["mine.py"]}, "plans": {"low": "plan.json"}}
    placement = place_engine(model, None, ServeOptions(ray_address="auto"), settings)(0)
    assert placement.settings["options"]["accelerator_path"] == [str(tmp_path / "mine.py")]
    assert [group.path for group in placement.files] == [tmp_path / "plan.json"]


def test_each_replica_has_its_own_gpus(monkeypatch):
    def devices(found, replicas, **load):
        monkeypatch.setattr("torch.cuda.device_count", lambda: found)
        model, options = ModelOptions.parse({"model_path": "demo"} | load), ServeOptions(dp_size=replicas)
        placement_of = place_engine(one_replica(model, options), model.gpu_ids, options, {})
        return [
            replica_gpu_options(model.device, **placement_of(number).settings["gpus"]) for number in range(replicas)
        ]

    assert devices(2, 2) == [{"device": "cuda:0"}, {"device": "cuda:1"}]
    assert devices(8, 2, gpu_ids="7,5,3,1") == [{"gpu_ids": [7, 5]}, {"gpu_ids": [3, 1]}]
    assert devices(4, 2, num_gpus=4) == devices(4, 2, ulysses_degree=2) == [{"gpu_ids": [0, 1]}, {"gpu_ids": [2, 3]}]
    assert devices(0, 2) == devices(2, 2, device="cpu") == devices(1, 2, device="cuda:0") == [{}, {}]
    with pytest.raises(RequestError, match="dp_size: needs 2 GPUs"):
        devices(1, 2)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("serve demo --dp-size 2 --num-gpus 3", "--num-gpus: gives 3 in all"),
        ("serve demo --dp-size 2 --num-gpus 2 --ulysses-degree 2", "--num-gpus: divided among 2 replicas"),
        ("serve demo --dp-size 2 --max-replicas 3", "--dp-size: is a fixed number"),
        ("serve demo --min-replicas 2", "--min-replicas: needs --max-replicas"),
        ("serve demo --min-replicas 3 --max-replicas 2", "--min-replicas: is over"),
        ("serve demo --ray-cpus 2", "--ray-cpus: needs --ray-address"),
        ("serve demo --ray-address somewhere", "--ray-address: 'somewhere' is not an address"),
        ("serve demo --ray-address auto --gpu-ids 0", "--gpu-ids: cannot choose a GPU on Ray"),
        ("serve --graph diffusion demo --max-replicas 2", "--max-replicas: follows an engine's queue"),
        ("generate --model-path demo --dp-size 2", "--dp-size: is for the replicas of `impasto serve`"),
        ("tune --model-path demo --dp-size 2", "--dp-size: is for the replicas of `impasto serve`"),
    ],
)
def test_bad_flags(words, error, cli):
    assert error in error_line(cli(*words.split()))


def test_an_engine_has_no_replicas():
    with pytest.raises(RequestError, match="dp_size: is for the replicas"):
        Engine.from_pretrained("demo", dp_size=2)
