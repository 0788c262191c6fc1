"""A graph whose stage streams as fast as it can."""

from impasto.graph import stage


def pour():
    @stage(concurrency=8)
    def run(payload):
        for _ in range(payload["count"]):
            yield "x" * payload["size"]
        return "done"

    return run
