"""A cast that works in the background, so that live frames seldom wait for its models."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from mmfuse_asd.people.cast import Cast
from mmfuse_asd.results import Person
from mmfuse_asd.scoring.scene import Scene

# Seconds of video after which the work on a scene counts, however fast the machine is.
LAG = 0.5


class LiveCast:
    def __init__(self, cast: Cast) -> None:
        self._cast, self._thread = cast, ThreadPoolExecutor(1)
        self._started: deque[tuple[float, Future[dict[str, str]]]] = deque()
        self._known: dict[str, str] = {}

    def add(self, scene: Scene) -> dict[str, str]:
        """Take a scene, and return the person of each of its tracks. Only a new track waits for its own scene."""
        self._started.append((scene.until, self._thread.submit(self._work, scene)))
        new = any(track.id not in self._known for track in scene.tracks)
        while self._started and (new or self._started[0][0] <= scene.until - LAG):
            self._known = self._started.popleft()[1].result()
        return self._known

    def flush(self) -> None:
        self._thread.submit(self._cast.flush).result()

    def people(self) -> list[Person]:
        return self._thread.submit(self._cast.people).result()[0]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _work(self, scene: Scene) -> dict[str, str]:
        self._cast.add(scene)
        return self._cast.guesses()
