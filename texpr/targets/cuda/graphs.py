"""Which runs of launches are kept as CUDA graphs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

MOST_GRAPHS = 16
_MOST_CANDIDATES = 1024


class Graphs:
    """A key holds all that a graph fixes: the sizes and the addresses."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._graphs: OrderedDict[Hashable, Any] = OrderedDict()
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._patience = 2  # calls with a key before it is captured

    def run(self, key: Hashable, launch: Callable[[Any], None], stream: Any) -> None:
        """Does on `stream`, exactly once, what `launch` does on the stream that it is given."""
        graph = self._graphs.get(key)
        if graph is None:
            sightings = self._sightings.pop(key, 0) + 1
            if sightings < self._patience:
                self._sightings[key] = sightings
                if len(self._sightings) > _MOST_CANDIDATES:
                    self._sightings.popitem(last=False)
                return launch(stream)
            graph = self._graphs[key] = self._capture(launch)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
                self._patience += 1  # more keys are in use than fit, so captures must become rare
        self._graphs.move_to_end(key)
        graph.launch(stream)

    def _capture(self, launch: Callable[[Any], None]) -> Any:
        """On a stream of its own: the default one cannot capture, and other threads may be using the caller's."""
        recorder = self._cupy.cuda.Stream(non_blocking=True)
        recorder.begin_capture()
        try:
            launch(recorder)
        finally:
            graph = recorder.end_capture()
        return graph
