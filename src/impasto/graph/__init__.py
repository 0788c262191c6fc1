"""Stage graphs: several models, in several processes, as one service."""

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

# Imported on first use, so that a stage's process starts without pydantic.
_HOMES = {
    "Capabilities": "config.fields",
    "Chunk": "handle",
    "DeadlineError": "handle",
    "Graph": "graph",
    "GraphConfig": "config.graph_config",
    "Handle": "handle",
    "StageConfig": "config.fields",
    "NoRoomError": "coordinator.process",
    "StageDiedError": "coordinator.process",
    "load_config": "config.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'impasto.graph' has no attribute {name!r}")
    return getattr(import_module(f"impasto.graph.{_HOMES[name]}"), name)
