"""What adding and removing a LoRA does to a worker's model, and the load options that refuse one."""

import asyncio

import pytest

from impasto import Engine
from impasto.engine.open_model import open_model
from impasto.errors import RequestError
from impasto.server.additions.catalog import Catalog
from impasto.server.additions.store import AdditionStore
from impasto.server.errors import ApiError
from impasto.server.options import ServeOptions
from impasto.server.protocol import Addition
from impasto.server.worker.diffusion.additions import Additions

from helpers import QUICK, arrays, same
from loading import own_pipeline, write_lora


@pytest.fixture(scope="module")
def ink(tmp_path_factory, folder):
    file = write_lora(tmp_path_factory.mktemp("loras") / "ink.safetensors", own_pipeline(folder("demo")), 0)
    return Addition("id", "lora", "ink", str(file))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"enable_torch_compile": True}, "with it in lora_path, or drop enable_torch_compile"),
        ({"performance_mode": "speed"}, "with it in lora_path, or drop performance_mode"),
        ({"tp_size": 2}, "tp_size"),
    ],
)
def test_a_load_option_that_takes_no_new_lora_is_named(ink, folder, option, words):
    processor = open_model({"model_path": folder("flux"), "device": "cpu"} | option)
    processor.loras.close()  # as loading does
    with pytest.raises(RequestError, match=words):
        Additions(processor).add_lora(ink, lambda lora: None)
    assert not processor.loras.nicknames


def test_a_graph_takes_none(ink, tmp_path):
    store = AdditionStore(tmp_path, ["split"], check_folder=None)
    catalog = Catalog(["split"], ServeOptions(), {"graph": "diffusion"}, store)
    with pytest.raises(ApiError, match="stage graph"):
        asyncio.run(catalog.add(None, ink, b"weights"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"dit_layerwise_offload": True}])
def test_checking_keeps_no_weights_and_unloading_frees_them(ink, device, options):
    def on_model(function):
        return engine.submit_between_steps(function).result()

    def weights():
        return on_model(lambda model: sum(weight.numel() for weight in model.denoisers[0].parameters()))

    with Engine.from_pretrained("demo", device=device, **options) as engine:
        plain, base, additions = arrays(engine.generate(**QUICK)), weights(), Additions(engine.processor)
        engine.sleep()
        additions.add_lora(ink, lambda lora: on_model(lambda model: model.adapters.check(lora)))
        assert weights() == base
        engine.wake_up()
        assert not same(arrays(engine.generate(**QUICK, lora_nickname=ink.id)), plain) and weights() > base
        lora = additions.remove(ink.id)
        on_model(lambda model: model.adapters.unload(lora.file))
        assert weights() == base and same(arrays(engine.generate(**QUICK)), plain)
