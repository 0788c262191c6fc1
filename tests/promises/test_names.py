"""Names that users depend on although no signature shows them. Each list may grow, and nothing may leave it."""

import pkgutil

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from impasto import Graph
from impasto.server.additions.store import Stored
from impasto.server.jobs.deliveries import Delivery
from impasto.server.jobs.record import Record, SavedRequest, Webhook
from impasto.server.protocol import Addition, GraphResult, JobSpec, Outcome, Output, Segment, Usage

from graph_server import GraphServer
from helpers import PROMPT, QUICK, ROOT
from serving import Server

STORED_FIELDS = {
    JobSpec: "task values names format compression priority stream progress previews owner additions",
    Addition: "id kind name source weight_name target scale",
    Stored: "version model created_at addition is_copy",
    Record: """
        id model created_at listed key digest facts in_worker deaths blame ended_at outcome error owner request webhook
    """,
    SavedRequest: "fields files",
    Webhook: "url status attempts last_error",
    Delivery: "job owner event_type ended_at webhook due_at",
    Outcome: "outputs report",
    Output: "format data facts thumbnail",
    GraphResult: "text audio finish_reason usage transcript language duration segments json",
    Usage: "prompt_tokens completion_tokens",
    Segment: "start end text",
}
PATHS_IN_SAVED_GRAPHS = {
    "conversation": "admit",
    "diffusion.config": "DiffusionConfig",
    "diffusion.stages": "PartStage",
    "ends": "awaited awaited_alone merge reply route",
    "qwen_omni.config": "QwenOmniConfig",
    "qwen_omni.stages": "intake thinker talker code2wav",
    "voice.config": "VoiceConfig",
    "voice.stages": "intake listen after_listening chat speak",
}
METRICS_OF_ANY_SERVER = """
    http_requests jobs denoiser_calls blocks job_seconds stage_seconds worker_up asleep worker_deaths queue_jobs
    held_jobs replicas replica_jobs replica_completed memory_bytes webhooks_pending webhook_attempts
"""


def missing(promised, found):
    return set(promised.split()) - set(found)


def metric_names(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {family.name.removeprefix("impasto_") for family in families if family.name.startswith("impasto_")}


@pytest.mark.parametrize("struct", STORED_FIELDS)
def test_stored_field_names(struct):
    assert not missing(STORED_FIELDS[struct], (field.encode_name for field in msgspec.structs.fields(struct)))


@pytest.mark.parametrize("module", PATHS_IN_SAVED_GRAPHS)
def test_import_paths_in_saved_graphs(module):
    assert not missing(PATHS_IN_SAVED_GRAPHS[module], dir(pkgutil.resolve_name(f"impasto.graph.builtin.{module}")))


def test_keys_of_an_engines_stats_and_a_results_metrics(demo):
    metrics, stats = demo.generate(**QUICK).metrics, demo.stats()
    assert not missing("active queued batch_sizes batch_obstacles pauses embedding_cache memory speed compiling", stats)
    assert not missing("warmup_seconds", stats)
    assert not missing("hits misses bytes", stats["embedding_cache"])
    assert not missing("request_id total_duration_ms memory_snapshots steps_skipped stages steps ranks", metrics)
    assert not missing("denoiser_calls_total denoiser_calls_computed blocks_total blocks_computed", metrics)
    assert not missing("encode denoise decode", metrics["stages"])
    assert not missing("before_forward after_forward", metrics["memory_snapshots"])
    assert not missing("rank denoiser_calls tokens", metrics["ranks"][0])


def test_keys_of_a_graphs_stats():
    with Graph.load(ROOT / "examples/graph/words.yaml") as graph:
        stats = graph.stats()["split"]
    assert not missing("count errors seconds queue_seconds queue running held restarts pid ready", stats)


@pytest.mark.long
def test_prometheus_names_of_an_engine(tmp_path):
    with Server(tmp_path, "demo") as server:
        server.client.images.generate(prompt=PROMPT, extra_body={"num_inference_steps": 2})
        found = metric_names(server)
    assert not missing(METRICS_OF_ANY_SERVER + "active_runs queued_runs batch_size", found)
    assert not missing("embedding_cache_hits embedding_cache_misses embedding_cache_bytes", found)


def test_prometheus_names_of_a_graph(tmp_path):
    with GraphServer(tmp_path) as server:
        found = {name.removeprefix("graph_stage_") for name in metric_names(server)}
    assert not missing(METRICS_OF_ANY_SERVER, found)
    assert not missing("requests errors run_seconds wait_seconds queued running restarts up", found)
