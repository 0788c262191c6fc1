"""What every served graph has: a card, figures, and news of its stages."""

import os
import threading
from collections.abc import Callable

from impasto.errors import ImpastoError
from impasto.graph.coordinator.process import NoRoomError, StageDiedError
from impasto.graph.graph import Graph
from impasto.server.errors import cannot_sleep
from impasto.server.logs import log
from impasto.server.protocol import Data, StageDiedMsg, StagesMsg


class GraphHost:
    _graph: Graph

    def _load(self, settings: Data) -> None:
        self._graph = Graph.load(settings["graph"], **settings["overrides"])

    def watch(self, send: Callable[[StagesMsg | StageDiedMsg], None]) -> None:
        def tell(down: list[str], error: ImpastoError | None) -> None:
            if isinstance(error, StageDiedError):
                send(StageDiedMsg(down, error.stages, error.status))
            elif isinstance(error, NoRoomError):
                send(StagesMsg(down, stranded=True))
            elif error:
                threading.Thread(target=self._give_up, args=(error,)).start()
            else:
                send(StagesMsg(down))

        self._graph.watch(tell)

    def stats(self) -> Data:
        return {"stages": self._graph.stats()}

    def sleep(self) -> None:
        raise cannot_sleep()

    def wake(self) -> None:
        """It is always awake."""

    def _card(self) -> Data:
        return {"stages": list(self._graph.plan.stages)}

    def _give_up(self, error: ImpastoError) -> None:
        """The supervisor then starts the whole graph anew, for as long as it takes."""
        try:
            log.error("A stage cannot be restarted: %s", error)
            self._graph.close()
        finally:
            os._exit(1)
