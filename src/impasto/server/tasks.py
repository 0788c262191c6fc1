"""The tasks that a model may serve. Each is a group of routes, and the `task` of the jobs that they make."""

from collections.abc import Collection

TASK_OF_OUTPUT = {"picture": "image", "video": "video", "video with sound": "video", "sound": "audio"}
MEDIA_TASKS = frozenset(TASK_OF_OUTPUT.values())
DIFFUSION_TASKS = MEDIA_TASKS | {"lora"}


def graph_tasks(declared: Collection[str], outputs: Collection[str]) -> frozenset[str]:
    """Return the tasks of a graph with these capabilities. One that declares none is served at /v1/graph/run."""
    if not (tasks := frozenset(declared) & {"chat", "speech", "transcribe"}):
        return frozenset({"graph"})
    return tasks | {"voice"} if "speech" in tasks or "audio" in outputs else tasks
