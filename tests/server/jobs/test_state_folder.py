"""Accidents to the state folder, between two servers and under a running one."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from impasto.media.write import encode_image

from echo_server import SYNC, completes, create, running, status
from graph_server import GraphServer, recording
from serving import PATIENCE, finished, refusal, wait_for

STORED = Path(__file__).parents[2] / "promises/stored"


def stop(server):
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


def files_of(server):
    return {path: path.read_bytes() for path in (server.state_dir / "job-outputs").rglob("*") if path.is_file()}


def listing(server):
    """Return the listed jobs, without the expiry that a recovery puts off."""
    return [job | {"expires_at": None} for job in server.http.get("/v1/videos").json()["data"]]


def refused_start(server):
    assert server.start().process.wait(PATIENCE) == 1
    return server.log.splitlines()[-1]


def delete_rows(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM jobs")


@pytest.mark.long
def test_a_lost_database_is_refused_and_then_rebuilt(echo):
    server = echo().start().ready()
    jobs = [finished(server, create(server, prompt, key=prompt)["id"]) for prompt in "ab"]
    listed, files, database = listing(server), files_of(server), server.state_dir / "jobs.sqlite"
    for accident in (
        Path.unlink,
        lambda path: path.write_bytes(b""),
        delete_rows,
        lambda path: path.write_text("x" * 999),
    ):
        stop(server)
        accident(database)
        assert "--recover-jobs" in refused_start(server) and files_of(server) == files
        server.start("--recover-jobs").ready()
        assert listing(server) == listed and all(completes(server, job) for job in jobs)
        assert create(server, "a", key="a")["id"] == jobs[0]["id"]
    assert "x" * 999 in [path.read_text() for path in server.state_dir.glob("jobs.sqlite.damaged-*")]
    stop(server)
    assert listing(server.start().ready()) == listed


@pytest.mark.parametrize("accident", ["an older backup", "a lost log"])
def test_jobs_that_the_database_has_forgotten_are_served_again(accident, echo, tmp_path):
    server = echo("--drain-timeout", 0).start().ready()
    jobs = [finished(server, create(server, "old")["id"]), create(server, "hold")]
    stop(server)
    backup = (database := server.state_dir / "jobs.sqlite").read_bytes()
    (tmp_path / "free hold").touch()
    server.start().ready()
    jobs += [create(server, "new"), deleted := create(server, "deleted")]
    assert all(completes(server, job) for job in jobs)
    server.http.delete(f"/v1/videos/{jobs.pop()['id']}")
    listed = listing(server)
    server.stop()
    (tmp_path / "free hold").unlink()  # so it cannot just run again
    (server.state_dir / "jobs.sqlite-wal").unlink()
    if accident == "an older backup":
        database.write_bytes(backup)
    server.start().ready()
    assert "Recovered 2 completed jobs" in server.log and status(server, deleted) == "gone"
    assert listing(server) == listed and all(completes(server, job) for job in jobs)


def test_only_what_is_marked_as_temporary_is_removed(echo):
    server = echo().start().ready()
    job = finished(server, create(server, "a")["id"])
    stop(server)
    outputs, id = server.state_dir / "job-outputs", f"video_{'0' * 32}"
    for name in (id, "mine", "mine.tmp", f"{id}.tmp"):
        (outputs / name).mkdir()
        (outputs / name / "0.mp4").write_bytes(bytes(2**20))
    server.start("--recover-jobs").ready()
    assert set(os.listdir(outputs)) == {job["id"], id, "mine", "mine.tmp"}
    assert "has 3 entries (3.0 MB) that belong to no completed job" in server.log


def test_outputs_of_the_first_format_are_recovered_from_their_own_records(echo):
    server = echo()
    shutil.copytree(STORED / "jobs-v1/job-outputs", server.state_dir / "job-outputs")
    (file,) = server.state_dir.rglob("*.mp4")
    os.utime(file.parent, (1e9, 1e9))  # far older than the retention
    assert "is missing or empty" in refused_start(server)
    server.start("--recover-jobs").ready()
    assert completes(server, create(server, "a"))  # after which old jobs are deleted
    job = server.http.get(f"/v1/videos/{file.parent.name}").json()
    assert [job[name] for name in ("status", "prompt", "seed", "size")] == ["completed", "a red fox", 1, "64x64"]
    assert server.http.get(job["outputs"][0]["url"]).content == file.read_bytes()


def test_the_first_format_is_not_completed_from_part_of_its_files(echo):
    server = echo()
    shutil.copytree(STORED / "jobs-v1", server.state_dir)
    (file,) = server.state_dir.rglob("*.mp4")
    unfinished = json.loads((server.state_dir / "expected.json").read_text())["unfinished"]
    cut = {"id": f"video_{'0' * 32}"}
    for job, data in ((unfinished, file.read_bytes()), (cut, file.read_bytes()[:-10])):
        (folder := server.state_dir / "job-outputs" / job["id"]).mkdir()
        (folder / "0.mp4").write_bytes(data)
    (server.state_dir / "job-scratch/tmp1").mkdir(parents=True)
    server.start("--recover-jobs", "--served-model-name", "clips").ready()
    assert status(server, cut) == "gone" and (folder / "0.mp4").read_bytes() == data
    url = finished(server, unfinished["id"])["outputs"][0]["url"]
    assert server.http.get(url).text == "a red fox 2;" * 5 and not (server.state_dir / "job-scratch").exists()


def test_images_of_the_first_format_are_recovered_and_the_oldest_job_expires_first(echo):
    server, images = echo(), {}
    shutil.copytree(STORED / "jobs-v1/job-outputs", outputs := server.state_dir / "job-outputs")
    (video,) = outputs.iterdir()
    for number, format in enumerate(("png", "jpeg", "webp")):
        (folder := outputs / f"image_{str(number + 1) * 32}").mkdir()  # newer than the video
        for index, color in enumerate(("red", "blue")):
            data = encode_image(Image.new("RGB", (8, 8), color), format, {"seed": index})
            (folder / f"{index}.{format}").write_bytes(data)
            images[f"/v1/images/{folder.name}/content?index={index}"] = f"image/{format}", data
    server.start("--recover-jobs", "--retention-gb", (sum(len(data) for _, data in images.values()) + 1) / 2**30)
    wait_for(lambda: not video.exists(), "the oldest job to expire")
    for url, expected in images.items():
        reply = server.ready().http.get(url)
        assert (reply.headers["content-type"], reply.content) == expected
    assert listing(server) == []


def assert_failed(server, words):
    for route in ("/v1/videos", SYNC):
        error = refusal(server.http.post(route, json={"prompt": "refused"}), 503)
        assert error["code"] == "storage_failed" and words in error["message"]
        assert str(server.state_dir) not in error["message"]
    wait_for(lambda: server.health() == "storage_failed")
    assert server.http.get("/health").status_code == 503


def test_a_part_that_goes_stops_admission_until_it_is_back(echo, tmp_path):
    server, away = echo().start().ready(), tmp_path / "away"
    for name in ("", "jobs.sqlite", "jobs.sqlite-wal"):
        job, path = create(server, f"hold {name}"), server.state_dir / name
        running(server, job)
        path.rename(away)
        assert_failed(server, "cannot be found")
        refusal(server.http.delete(f"/v1/videos/{job['id']}"), 503)
        (tmp_path / f"free hold {name}").touch()
        wait_for(lambda: f"{job['id']} is delayed" in server.log)  # noqa: B023
        assert status(server, job) == "in_progress" and not path.exists()

        (shutil.copytree if away.is_dir() else shutil.copy)(away, path)
        assert_failed(server, "has been replaced")
        (shutil.rmtree if away.is_dir() else os.unlink)(path)
        away.rename(path)
        assert completes(server.ready(), job)
        assert len((tmp_path / f"began hold {name}").read_text().split()) == 1
    listed = listing(server)
    server.stop()
    assert listing(server.start().ready()) == listed and len(listed) == 3


def test_a_removed_folder_is_noticed_with_no_request_and_the_drain_ends(echo):
    server = echo("--drain-timeout", 0.5).start().ready()
    job = create(server, "hold")
    wait_for((server.state_dir / "checkpoints" / job["id"]).exists)  # or it may appear during the removal
    shutil.rmtree(server.state_dir)
    wait_for(lambda: "Taking no jobs" in server.log)
    assert_failed(server, "cannot be found")
    stop(server)
    assert not server.state_dir.exists() and "Traceback" not in server.log


@pytest.mark.long
@pytest.mark.parametrize("words", ["emptied", "overwritten"])
def test_a_database_that_is_written_over(words, echo):
    server = echo().start().ready()
    job, database = finished(server, create(server, "a")["id"]), server.state_dir / "jobs.sqlite"
    stop(server)  # which moves everything from the log into the file
    backup = database.read_bytes()
    later = finished(server.start().ready(), create(server, "b")["id"])
    with closing(sqlite3.connect(database)) as db:  # as a backup tool may, which must do no harm
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert server.health() == "ok"
    database.write_bytes(b"" if words == "emptied" else backup)
    assert_failed(server, words)
    stop(server)
    server.start("--recover-jobs").ready()
    assert completes(server, job) and completes(server, later)


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root can write anywhere")
def test_a_folder_that_turns_read_only(echo):
    server = echo()
    if os.geteuid() == 0:  # give up the right to ignore permissions
        server.command[:0] = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    server.start().ready()
    for name in ("", "jobs.sqlite", "job-outputs"):
        (server.state_dir / name).chmod(0o500)
        assert_failed(server, "is read-only")
        (server.state_dir / name).chmod(0o700)
        assert completes(server, create(server, "a")) and server.health() == "ok"


def test_voices_that_go_are_not_replaced_by_an_empty_database(tmp_path):
    def upload(name):
        fields = {"name": name, "consent": "yes"}
        return server.http.post("/v1/audio/voices", data=fields, files={"audio_sample": ("a.wav", recording(600))})

    with GraphServer(tmp_path) as server:
        assert upload("first").status_code == 200
        (path := server.state_dir / "voices.sqlite").rename(tmp_path / "away")
        for reply in (upload("second"), server.http.get("/v1/audio/voices")):
            assert refusal(reply, 503)["code"] == "storage_failed"
        assert server.health() == "storage_failed" and not path.exists()
        (tmp_path / "away").rename(path)
        assert [voice["name"] for voice in server.http.get("/v1/audio/voices").json()["uploaded_voices"]] == ["first"]
