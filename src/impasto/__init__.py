"""Impasto: an inference engine for generative media."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from impasto.errors import (
    CancelledError,
    GenerationError,
    ImpastoError,
    ImpastoWarning,
    ModelError,
    OutputError,
    RequestError,
)
from impasto.utils.library_logs import hush_imports as _hush_imports
from impasto.version import __version__

if TYPE_CHECKING:
    from impasto.accelerators.forecast.plan import Plan
    from impasto.engine.engine import Engine
    from impasto.engine.job import Job, Preview, Progress
    from impasto.graph.config.graph_config import GraphConfig
    from impasto.graph.graph import Graph
    from impasto.request import Request
    from impasto.result import Result
    from impasto.sglang import DiffGenerator

__all__ = [
    "CancelledError",
    "DiffGenerator",
    "Engine",
    "GenerationError",
    "Graph",
    "GraphConfig",
    "ImpastoError",
    "ImpastoWarning",
    "Job",
    "ModelError",
    "OutputError",
    "Plan",
    "Preview",
    "Progress",
    "Request",
    "RequestError",
    "Result",
    "__version__",
]

# Imported on first use, so that `impasto --help` does not wait for torch.
_HOMES = {
    "DiffGenerator": "sglang",
    "Engine": "engine.engine",
    "Graph": "graph.graph",
    "GraphConfig": "graph.config.graph_config",
    "Job": "engine.job",
    "Plan": "accelerators.forecast.plan",
    "Preview": "engine.job",
    "Progress": "engine.job",
    "Request": "request",
    "Result": "result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'impasto' has no attribute {name!r}")
    _hush_imports()
    return getattr(import_module(f"impasto.{_HOMES[name]}"), name)
