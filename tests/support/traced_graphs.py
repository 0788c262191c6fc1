"""A stand-in for Inductor, which runs each graph as it was traced. As a program, it is a background compiler."""

import os

from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable

from impasto.compilation import background_main, compiler


class TracedGraph(GraphModuleSerializableCallable):
    counts = None  # those of the latest `counting_build`, since a graph may have come from the cache or a child

    def __call__(self, *arguments):
        TracedGraph.counts["run"] += 1
        return super().__call__(*arguments)


def counting_build(counts):
    """Return a replacement for `compiler.build` that runs graphs as traced, and counts the builds and the runs."""

    def build(graph, inputs):
        counts["built"] += 1
        return TracedGraph(graph)

    TracedGraph.counts = counts
    return build


if __name__ == "__main__":
    import traced_graphs  # a graph must be pickled under this name

    compiler.build = traced_graphs.counting_build({"built": 0})
    os.nice = lambda increment: 0  # or other tests would starve it
    background_main.main()
