"""Finding where one shot ends and the next begins."""

from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from mmfuse_asd.media.picture import Picture

THUMBNAIL = (96, 54)


def mark_cuts(pictures: Iterable[Picture], blanks: list[list[float]]) -> Iterator[Picture]:
    """Yield the pictures with ``starts_shot`` set, and add the first and last time of each blank run to ``blanks``."""
    # Imported here because it is slow to load, and given boxes do not need it.
    from scenedetect import AdaptiveDetector, FrameTimecode

    # In the dark, hue and saturation are mostly noise. So hue is left out, and black is lifted to grey.
    weights = AdaptiveDetector.Components(delta_hue=0.0)
    detector = AdaptiveDetector(min_scene_len=0, min_content_val=16, weights=weights)
    delay = detector.event_buffer_length
    waiting: deque[Picture] = deque()
    count, was_blank = 0, False

    def is_cut(thumbnail: np.ndarray) -> bool:
        """Whether the picture ``delay`` places before this one starts a shot."""
        nonlocal count
        count += 1
        return bool(detector.process_frame(FrameTimecode(count, 25.0), cv2.add(thumbnail, (32, 32, 32, 0))))

    for picture in pictures:
        thumbnail = cv2.cvtColor(picture.yuv(picture.whole(*THUMBNAIL), *THUMBNAIL), cv2.COLOR_YUV2BGR_I420)
        if not count:  # The detector judges a picture by its neighbours, so the first and the last are repeated.
            picture.starts_shot = True
            for _ in range(delay):
                is_cut(thumbnail)
        blank = bool(cv2.meanStdDev(thumbnail[1:-1, 1:-1])[1].max() < 1)
        if blank and not was_blank:
            blanks.append([picture.time, picture.time])
        if blank:
            blanks[-1][1] = picture.time
        was_blank = blank
        waiting.append(picture)
        if is_cut(thumbnail):
            waiting[0].starts_shot = True
        if len(waiting) > delay:
            yield waiting.popleft()
    for remaining in range(delay, 0, -1):
        if waiting and is_cut(thumbnail) and len(waiting) == remaining:
            waiting[0].starts_shot = True
        if len(waiting) == remaining:
            yield waiting.popleft()
