"""Stage graphs: several models, each in its own process, joined into one service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from impasto.graph.api import Context, stage

if TYPE_CHECKING:
    from impasto.graph.config.fields import Capabilities, StageConfig
    from impasto.graph.config.graph_config import GraphConfig
    from impasto.graph.config.load import load_config
    from impasto.graph.coordinator.process import NoRoomError, StageDiedError
    from impasto.graph.graph import Graph
    from impasto.graph.handle import Chunk, DeadlineError, Handle

__all__ = [
    "Capabilities",
    "Chunk",
    "Context",
    "DeadlineError",
    "Graph",
    "GraphConfig",
    "Handle",
    "NoRoomError",
    "StageConfig",
    "StageDiedError",
    "load_config",
    "stage",
]

# These names are imported on first use, so that a stage's process starts without pydantic.
_LAZY_MODULES = {
    "config.fields": ("Capabilities", "StageConfig"),
    "config.graph_config": ("GraphConfig",),
    "config.load": ("load_config",),
    "coordinator.process": ("NoRoomError", "StageDiedError"),
    "graph": ("Graph",),
    "handle": ("Chunk", "DeadlineError", "Handle"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_MODULES.items():
        if name in names:
            return getattr(import_module(f"impasto.graph.{module}"), name)
    raise AttributeError(f"module 'impasto.graph' has no attribute {name!r}")
