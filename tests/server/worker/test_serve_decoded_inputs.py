"""A real model's queue of large images, which are small as files."""

import platform
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from PIL import Image

from serving import Server, data_url, hanging_up, refusal, wait_for

EDITS = "/v1/images/edits"


def edit(side, **fields):
    image = {"image_url": data_url(Image.new("1", (side, side)))}
    return {"prompt": "a", "size": "64x64", "images": [image], "num_inference_steps": 2} | fields


def test_large_images_wait_undecoded_and_hold_up_no_other_request(tmp_path):
    with Server(tmp_path, "demo", "--max-decoded-mb", 256) as server:
        endless = edit(2100, num_inference_steps=1000, n=10)
        with ExitStack() as clients:
            for _ in range(20):
                clients.enter_context(hanging_up(server, EDITS, endless))
            wait_for(lambda: server.metric("undecoded_jobs") == 18 and server.metric("queue_jobs") == 20)
            for param, value in (("quality", "unheard of"), ("n", 11), ("diffusers_kwargs", {"no_such": 1})):
                assert refusal(server.http.post(EDITS, json=endless | {param: value}))["param"] == param
            assert server.http.post(EDITS, json=edit(64, priority=1)).status_code == 200
            assert server.http.post(EDITS, json=edit(2100, priority=1)).status_code == 200
            assert server.metric("undecoded_jobs") == 18
            assert 2 * 4 * 2100**2 <= server.metric("decoded_input_bytes") < 3 * 4 * 2100**2
        wait_for(lambda: server.metric("decoded_input_bytes") == server.metric("undecoded_jobs") == 0)


@pytest.mark.long
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left to themselves")
def test_an_idle_worker_returns_the_memory_of_large_jobs(tmp_path):
    with Server(tmp_path, "demo") as server, ThreadPoolExecutor(4) as clients:
        assert server.http.post(EDITS, json=edit(64)).status_code == 200
        worker, large = server.worker, edit(4096)
        before = worker.memory_info().rss
        assert set(clients.map(lambda _: server.http.post(EDITS, json=large).status_code, range(6))) == {200}
        wait_for(lambda: worker.memory_info().rss < before + 20 * 2**20, "the worker's memory to return")
