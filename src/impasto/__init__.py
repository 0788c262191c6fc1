"""Impasto: an inference engine for generative media."""

from importlib import import_module
from typing import TYPE_CHECKING

from impasto.errors import (
    CancelledError,
    GenerationError,
    ImpastoError,
    ImpastoWarning,
    ModelError,
    OutputError,
    RequestError,
)
from impasto.utils.libraries import configure_libraries as _configure_libraries
from impasto.utils.libraries import fast_imports as _fast_imports
from impasto.version import __version__

if TYPE_CHECKING:
    from impasto.accelerators.forecast.plan import Plan
    from impasto.engine.accelerated import AcceleratedPipeline, accelerate
    from impasto.engine.engine import Engine
    from impasto.engine.job import Job, Preview, Progress
    from impasto.graph.config.graph_config import GraphConfig
    from impasto.graph.graph import Graph
    from impasto.models.demo import demo_pipeline
    from impasto.request import Request
    from impasto.result import Result
    from impasto.sglang import DiffGenerator

__all__ = [
    "AcceleratedPipeline",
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
    "accelerate",
    "demo_pipeline",
]

# Imported on first use, so that `impasto --help` does not wait for torch.
_LAZY_MODULES = {
    "AcceleratedPipeline": "engine.accelerated",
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
    "accelerate": "engine.accelerated",
    "demo_pipeline": "models.demo",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'impasto' has no attribute {name!r}")
    if name not in ("Plan", "Request", "Result"):  # the others can load a model
        _configure_libraries()  # sets two environment variables, so that no library downloads native code
    with _fast_imports(freeze=False):
        return globals().setdefault(name, getattr(import_module(f"impasto.{_LAZY_MODULES[name]}"), name))
