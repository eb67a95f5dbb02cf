"""Telling what has not changed, so that the detector need not look at it again."""

import cv2
import numpy as np

from mmfuse_asd.media.picture import Picture, square_view
from mmfuse_asd.video.networks import MIN_SCORE, Face, detect

# A face that comes into view changes the picture there by more than this share of the contrast.
REGION_CHANGE = 0.4
# However still a region is, it is scanned again after this many seconds.
RESCAN = 4.0


class _Glance:
    """A small grey copy of the square about a box, to compare later pictures with."""

    def __init__(self, picture: Picture, box: np.ndarray, side: int) -> None:
        self.time = picture.time
        self._view, self._side = square_view(box, 1, side), side
        self._grey = picture.grey(self._view, side)

    def change(self, picture: Picture) -> np.ndarray:
        """Return the mean difference about each pixel. It counts against the contrast, as dim is not still."""
        difference = cv2.absdiff(picture.grey(self._view, self._side), self._grey).astype(np.float32)
        return cv2.blur(difference, (4, 4)) / max(cv2.meanStdDev(self._grey)[1].item(), 1.0)

    def pixels(self, box: np.ndarray) -> tuple[slice, slice]:
        """Return the rows and columns of the copy that a box covers."""
        x1, y1, x2, y2 = ((box - np.tile(self._view[:, 2], 2)) / self._view[0, 0]).round().clip(0).astype(int)
        return slice(y1, y2), slice(x1, x2)


class Lookout:
    """Runs the detector on a region only if something has changed there, outside the faces that it saw last time."""

    def __init__(self) -> None:
        self._seen: dict[bytes, tuple[_Glance, list[Face]]] = {}

    def __call__(self, picture: Picture, region: np.ndarray) -> list[Face]:
        key = region.tobytes()
        if key in self._seen:
            glance, faces = self._seen[key]
            change = glance.change(picture)
            for face in faces:
                change[glance.pixels(face.box)] = 0
            if change.max() < REGION_CHANGE and picture.time - glance.time < RESCAN:
                return list(faces)
        faces = detect(picture, region)
        # A weak hit has had its close look, and gets another only if something changes.
        self._seen[key] = _Glance(picture, region, 64), [face for face in faces if face.score >= MIN_SCORE]
        return faces
