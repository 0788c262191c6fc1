"""Recognizes the stage files of vLLM-Omni and SGLang-Omni, whose stages are those programs' own code."""

from collections.abc import Mapping

from impasto.errors import RequestError

_REMEDY = (
    "for Qwen3-Omni use the graph qwen-omni, with --model-path and flags such as --thinker-gpu 0, "
    "and otherwise see docs/reference/moving.md"
)
_VLLM_KEYS = ("stage_args", "async_chunk", "connectors", "base_config")


def refuse_peer_stages(values: Mapping[str, object]) -> None:
    stages = values.get("stages")
    keys = {key for stage in stages if isinstance(stage, Mapping) for key in stage} if isinstance(stages, list) else ()
    if "stage_id" in keys or any(key in values for key in _VLLM_KEYS):
        raise RequestError(f"this is a stage file of vLLM-Omni, whose stages are its own code; {_REMEDY}", "graph")
    if "factory_path" in keys:
        cause = "this is a stage file of SGLang-Omni 0.1.9, which names factories by factory_path"
        raise RequestError(f"{cause}; {_REMEDY}", "graph")


def refuse_peer_config(name: str) -> None:
    """Refuse a `config_cls` that is not known here, if it is named like one of SGLang-Omni's."""
    if name.endswith("PipelineConfig"):
        raise RequestError(f"{name} is a config of SGLang-Omni, whose stages are its own code; {_REMEDY}", "config_cls")
