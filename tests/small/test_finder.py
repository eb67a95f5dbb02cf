"""The face finder on profiles and on heads without a face, from clips of the training set."""

from itertools import islice

import av
import cv2
import numpy as np

from mmfuse_asd.media.picture import Picture
from mmfuse_asd.video.networks import confirm, scan, search

PROFILES = ["id00528/G1H52Y68uKU_00004", "id00528/bD7Suz509y4_00036", "id00528/cAOz2B3eGQ4_00049"]


def images(path, step):
    """Yield frames at about the size that a face has in a scene."""
    with av.open(path) as container:
        for frame in islice(container.decode(video=0), 20, None, step):
            small = cv2.resize(frame.to_ndarray(format="rgb24"), (112, 112), interpolation=cv2.INTER_AREA)
            yield cv2.copyMakeBorder(small, 64, 64, 64, 64, cv2.BORDER_REPLICATE)


def faces_in(image, earlier=None):
    picture = Picture.from_rgb(image)
    return list(filter(None, (confirm(picture, hit, earlier) for hit in scan(picture, tiled=False))))


def test_full_profiles_are_found_even_where_the_mesh_is_not(data_dir):
    found = []
    for name in PROFILES:
        shown = list(images(data_dir / "voxceleb" / f"{name}.mp4", 6))
        found += [faces_in(image, Picture.from_rgb(earlier)) for earlier, image in zip(shown, shown[4:], strict=False)]
    assert np.mean([len(faces) == 1 for faces in found]) > 0.8
    assert any(faces[0].points is None for faces in found if faces)


def test_a_track_does_not_stay_on_a_head_whose_face_is_gone(data_dir):
    kept = []
    for path in sorted(data_dir.glob("hdtf/*/1.mp4"))[::2]:
        image = next(images(path, 1))
        (face,) = faces_in(image)
        x, y = face.points[10, :2].astype(int)
        cv2.fillConvexPoly(image, cv2.convexHull(face.points[:, :2].astype(np.int32)), image[y - 8, x].tolist())
        kept.append(search(Picture.from_rgb(image), face.box) is not None)
    assert sum(kept) <= 1
