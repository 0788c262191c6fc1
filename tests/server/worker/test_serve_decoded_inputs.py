"""A real model's queue of large images, which are small as files."""

from contextlib import ExitStack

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
