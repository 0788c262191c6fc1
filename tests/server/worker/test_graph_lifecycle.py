"""A served graph from its flags to its end: stored voices, killed stages, signals, and a graph of plain data."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import openai
import pytest

from impasto.cli.main import main
from impasto.server.voices import VERSION

from graph_server import GraphServer, asking, listen, recording, write_graph
from serving import PATIENCE, Server, has_ended, refusal, wait_for

COUNTER = {"stages": [{"name": "count", "factory": "echo_graph.count", "terminal": True}]}


def upload(server, name, audio, **fields):
    return server.client.audio.voices.create(name=name, consent="yes", audio_sample=audio, extra_body=fields)


def test_uploaded_voices_are_used_kept_and_deleted(tmp_path):
    name = "../../é/ b"
    (folder := tmp_path / "a" / "b").mkdir(parents=True)  # so that a path made from the name would stay inside tmp_path
    with GraphServer(folder) as server:
        voice = upload(server, name, recording(600), ref_text="hum")
        upload(server, "other", recording(800))
        for taken in (name, "default", "low", voice.id):
            with pytest.raises(openai.ConflictError):
                upload(server, taken, recording())
        for audio in (b"noise", recording(seconds=61, rate=8000)):
            with pytest.raises(openai.BadRequestError, match="audio_sample"):
                upload(server, "bad", audio)
        assert listen(server.speech("a b c", {"id": voice.id}, response_format="wav"))[1] == 600
    assert not [path for path in tmp_path.rglob("*é*")]
    assert (server.state_dir / "voices.sqlite").stat().st_mode & 0o077 == 0

    with GraphServer(folder, requires_uploaded_voice=True) as server:
        listed = server.http.get("/v1/audio/voices").json()
        assert listed["voices"] == ["default", name, "other"]
        assert listed["uploaded_voices"][0] == voice.to_dict()
        server.chat("a", modalities=["text", "audio"], audio={"voice": name, "format": "wav"})
        assert (server.request["ref_audio"], server.request["ref_text"]) == ({"pitch": 600, "seconds": 1}, "hum")
        assert server.client.audio.voices.delete(name).id == voice.id
        for gone in (name, "low"):
            with pytest.raises(openai.BadRequestError, match="there is no voice"):
                server.speech("a", gone)
        refusal(server.http.delete(f"/v1/audio/voices/{voice.id}"), 404)
        refusal(server.http.delete("/v1/audio/voices/default"))

    with GraphServer(folder, takes_uploaded_voices=False, inputs=["text"], tasks=["chat", "speech"]) as server:
        assert server.http.get("/v1/audio/voices").json()["voices"] == ["default", "low"]
        for attempt in (
            lambda: upload(server, "new", recording()),
            lambda: server.speech("a", "other"),
            lambda: server.speech("a", extra_body={"ref_audio": "data:;base64,"}),
        ):
            with pytest.raises(openai.BadRequestError, match="cannot imitate a voice"):
                attempt()
        with pytest.raises(openai.BadRequestError, match="takes no image"):
            server.chat([{"type": "image_url", "image_url": {"url": "data:,"}}])
        refusal(server.http.post("/v1/audio/transcriptions"), 404)

    with closing(sqlite3.connect(server.state_dir / "voices.sqlite")) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    assert server.start().process.wait(PATIENCE) == 1
    assert "a newer Impasto" in server.log


def test_a_dead_stage_is_restarted_and_one_that_cannot_be_restarts_the_worker(tmp_path):
    with GraphServer(tmp_path) as server:
        worker = server.worker
        (tmp_path / "slow").touch()
        error = refusal(server.http.post("/v1/chat/completions", json={"messages": asking("crash")}), 500)
        assert (error["code"], "stage think died (exit status 3)" in error["message"]) == ("worker_died", True)
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "restarting", "stages_down": ["think"]})
        assert [server.metric("graph_stage_up", stage=name) for name in ("think", "speak")] == [0, 1]
        assert "Retry-After" in server.http.post("/v1/audio/speech", json={"input": "a"}).headers
        (tmp_path / "slow").unlink()
        assert server.ready().chat("back").choices[0].message.content == "back "
        assert (server.worker, server.metric("graph_stage_restarts_total")) == (worker, 1)

        (tmp_path / "broken").touch()
        stream, stages = server.chat("a wait", stream=True), server.stages
        for stage in stages:
            stage.kill()
        with pytest.raises(openai.APIError, match="send the request again"):
            list(stream)
        wait_for(lambda: has_ended(worker), "the worker to give up")
        assert server.health() == "restarting"
        assert "the weights are gone" in server.log
        (tmp_path / "broken").unlink()
        assert server.ready().chat("again").choices[0].message.content == "again "


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(tmp_path, tmp_path_factory, number):
    sockets = tmp_path_factory.mktemp("s")
    server = GraphServer(tmp_path, "--endpoints", json.dumps({"base_path": str(sockets)}))
    with server.log_file.open("ab") as log:
        server.process = subprocess.Popen(server.command, stderr=log, env=server.env, start_new_session=True)
    with server:
        processes, stream = [server.worker, *server.stages], server.chat("a wait b", stream=True)
        assert (len(processes), len(list(sockets.iterdir()))) == (3, 1)
        if number == signal.SIGKILL:
            server.process.kill()
        else:
            os.killpg(server.process.pid, number)
            for process in processes if number == signal.SIGTERM else ():  # as a service manager does
                process.terminate()
            wait_for(lambda: server.health() == "draining")
            (tmp_path / "go").touch()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "a wait b "
            assert server.process.wait(PATIENCE) == 0
        wait_for(lambda: all(map(has_ended, processes)), "the stages to end")
        stream.close()
    assert not list(sockets.iterdir())


def test_a_graph_with_no_tasks_takes_plain_json(tmp_path):
    (config := tmp_path / "flags.yaml").write_text(f"graph: {write_graph(tmp_path, COUNTER)}\nname: old\nport: 1")
    with Server(tmp_path, "--config", config, "--name", "counter", device=None) as server:
        output = {"squares": [0, 1, 4], "bytes": "YWJj"}
        body = {"input": {"to": 3}, "model": "counter"}
        assert server.http.post("/v1/graph/run", json=body).json() == {"output": output}
        lines = server.http.post("/v1/graph/run", json=body | {"stream": True}).text.splitlines()
        chunks = [{"type": "graph.chunk", "stage": "count", "data": n} for n in range(3)]
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        assert events == [*chunks, {"type": "graph.completed", "output": output}]
        assert refusal(server.http.post("/v1/graph/run", json={}))["param"] == "input"
        assert "has POST /v1/graph/run" in refusal(server.http.post("/v1/chat/completions"), 404)["message"]
        late = server.http.post("/v1/graph/run", json={"input": {"to": 1, "pause": 600}, "timeout": 0.05})
        assert refusal(late, 504)["param"] == "timeout"


def test_a_stage_that_cannot_load_ends_the_server_with_one_line(tmp_path):
    (tmp_path / "broken").touch()
    server = GraphServer(tmp_path).start()
    assert server.process.wait(PATIENCE) == 1
    loading, line = server.log.splitlines()
    assert "INFO Loading" in loading
    assert line == "impasto: error: stage think could not start: RuntimeError: the weights are gone"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--graph", "voic"], "did you mean voice?"),
        (["--graph", "voice", "--dit-precision", "fp16"], "--dit-precision: no such option"),
        (["--graph", "voice", "--speedup", "2"], "--speedup: no such option"),
        (["--graph", "voice", "--plan", "low=exact"], "--plan: is for a diffusion model"),
        (["--graph", "voice", "--chat-memory-fraction", "2"], "--chat-memory-fraction: "),
        (["--graph", "voice", "--chat-gpu", "0", "--listen-gpu", "0"], "listen"),
        (["--graph", "voice", "--listen-gpu", "0,1"], "does not split its model"),
        (["--graph", "voice", "--port", "-1"], "--port: "),
        (["a", "--graph", "voice", "--model-path", "b"], "--model-path: is given twice"),
        (["--graph", "diffusion"], "--model-path: is required"),
        (["demo", "--graph", "diffusion", "--dit-precision", "fp3"], "--dit-precision: "),
        (["--graph", "diffusion", "demo", "--upsampler-path", "a"], "--upsampler-path: "),
        (["demo", "--chat-gpu", "0"], "there is no flag --chat-gpu"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(capsys, words, message):
    assert main(["serve", *words]) == 2
    assert message in capsys.readouterr().err
