"""One real server for a team: an image model, a video model and the voice graph, under load and through two kills."""

import io
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import psutil
import pytest
import yaml
from gate_accelerator import GATE_FLAGS, GATED
from PIL import Image

from impasto.media.write import Video, encode_mp4

import tiny
from graph_server import asking
from helpers import PROMPT, STANDARD_CALL, psnr, stock, stock_pipeline
from serving import PATIENCE, Server, ended, image_of, refusal, wait_for
from voices import steady_voice

pytestmark = pytest.mark.long

KEYS = {"design": "key-of-design", "web-app": "key-of-web-app"}
ROUTES = {"image": "/v1/images/jobs", "video": "/v1/videos"}
IMAGE_CALL = STANDARD_CALL | {"prompt": PROMPT, "num_inference_steps": 6}
VIDEO_CALL = tiny.call_of("wan21", 12)


def as_key(name):
    return {"Authorization": f"Bearer {KEYS[name]}"}


@pytest.fixture
def server(tmp_path, folder):
    defaults = {name: value for name, value in VIDEO_CALL.items() if name != "prompt"}
    models = {
        "clips": {"model_path": str(folder("wan21")), "batching_max_size": 1} | defaults,  # so that it is bit for bit
        "stills": {"model_path": "demo", "num_inference_steps": IMAGE_CALL["num_inference_steps"]},
        "voice": {"graph": "voice", "max_seq_len": 256, "text_to_speech": steady_voice(tmp_path)},
    }
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
    (tmp_path / "keys.yaml").write_text(yaml.safe_dump({"keys": KEYS}))
    flags = ["--models", tmp_path / "models.yaml", "--api-keys", tmp_path / "keys.yaml", *GATE_FLAGS]
    with Server(tmp_path, *flags, env={"MARKS": str(tmp_path)}) as server:
        yield server


class Team:
    """The clients of both keys. None names a model, and all try again while their model or the server is down."""

    def __init__(self, server):
        self.server = server
        self.jobs = []  # each with its owner and its kind

    def create_jobs(self, **video_fields):
        for kind, prompt in (("image", PROMPT), ("video", VIDEO_CALL["prompt"])):
            for owner in KEYS:
                body = {"prompt": prompt, "seed": len(self.jobs)} | (video_fields if kind == "video" else {})
                reply = self.server.http.post(ROUTES[kind], json=body, headers=as_key(owner))
                assert reply.status_code == 200, reply.text
                self.jobs.append((owner, kind, reply.json()))

    def ask(self, pool, seed):
        """Start an image, a chat and some speech, and return their futures."""
        design, web_app = (self.server.client.with_options(api_key=key) for key in KEYS.values())
        question = asking("What is the capital of France?")
        calls = (
            lambda: design.images.generate(prompt=PROMPT, extra_body={"seed": seed}),
            lambda: web_app.chat.completions.create(model="", messages=question, max_tokens=10, temperature=0),
            lambda: design.audio.speech.create(model="", voice="alloy", input="Good morning.", response_format="wav"),
        )
        return [pool.submit(wait_for, lambda call=call: unless_down(call), "an answer") for call in calls]


def unless_down(call):
    try:
        return call()
    except openai.APIConnectionError:
        return None
    except openai.APIStatusError as error:
        assert error.status_code == 503, error
        return None


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_a_mixed_load_of_two_keys_passes_through_the_death_of_a_worker_and_of_the_server(server, folder, tmp_path):
    team, http = Team(server), server.http
    http.headers.update(as_key("design"))
    with ThreadPoolExecutor(9) as pool:
        answers = [team.ask(pool, seed=0)]
        team.create_jobs()
        engines = [child for child in psutil.Process(server.process.pid).children() if not child.children()]
        assert len(engines) == 2
        min(engines, key=psutil.Process.create_time).kill()  # models load in the order of the file
        wait_for(lambda: server.health() == "degraded")
        answers.append(team.ask(pool, seed=1))
        team.create_jobs()
        server.ready()
        assert server.metric("worker_deaths_total") == server.metric("worker_deaths_total", model="clips") == 1

        answers.append(team.ask(pool, seed=2))
        (hold := tmp_path / "hold 6").touch()
        team.create_jobs(**GATED)
        server.stop()
        hold.unlink()
        server.start().ready()
        assert "unfinished jobs" in server.log
        answers = [[answer.result() for answer in each] for each in answers]

    stills, clips = stock_pipeline(folder("demo")), stock_pipeline(folder("wan21"))
    for seed, (image, chat, speech) in enumerate(answers):
        assert image.model == "stills" and psnr(image_of(image.data[0]), stock(stills, seed, **IMAGE_CALL)[0]) > 50
        assert chat.model == "voice" and "Paris" in chat.choices[0].message.content
        assert speech.content == answers[0][2].content
    heard = http.post("/v1/audio/transcriptions", files={"file": speech.content}, data={"language": "en"})
    assert "morning" in heard.json()["text"].lower()

    for owner, kind, job in team.jobs:
        http.headers.update(as_key(owner))
        done = ended(server, job)
        assert (done["status"], done["model"]) == ("completed", {"image": "stills", "video": "clips"}[kind])
        data = http.get(url := done["outputs"][0]["url"]).content
        if kind == "image":
            assert psnr(Image.open(io.BytesIO(data)), stock(stills, job["seed"], **IMAGE_CALL)[0]) > 50
        else:  # MP4 is lossy, so stock's frames go through the same encoder
            expected = encode_mp4(Video(stock(clips, job["seed"], **VIDEO_CALL)[0], done["fps"]), None, {})
            assert np.array_equal(frames_of(data), frames_of(expected))

        listed = {each["id"] for each in http.get(ROUTES[kind]).json()["data"]}
        assert listed == {each["id"] for *place, each in team.jobs if place == [owner, kind]}
        (other,) = KEYS.keys() - {owner}
        path = f"{ROUTES[kind]}/{job['id']}"
        for method, target in (("GET", path), ("GET", url), ("DELETE", path)):
            assert refusal(http.request(method, target, headers=as_key(other)), 404)["code"] == "not_found"
    assert "Traceback" not in server.log


def test_a_missing_file_is_named_before_any_model_loads(tmp_path):
    models = {"first": "demo", "second": {"model_path": "demo", "plan": {"low": str(tmp_path / "gone.json")}}}
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": models}))
    server = Server(tmp_path, "--models", tmp_path / "models.yaml").start()
    try:
        assert server.process.wait(PATIENCE) == 2
    finally:
        server.__exit__()
    error = server.log.splitlines()[-1]
    assert error.startswith("impasto: error: models.second.plan: ") and "gone.json" in error
    assert "Loading" not in server.log
