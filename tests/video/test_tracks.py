import threading

import cv2
import numpy as np
import pytest
from media import RATE, drifting, noise, scene, write_video

from mmfuse_asd.errors import InputError
from mmfuse_asd.media.picture import Moment, Picture
from mmfuse_asd.pipeline import Pipeline
from mmfuse_asd.preprocessing import LANDMARK_POINTS, Preprocessing
from mmfuse_asd.video import FaceReader, clip_from_images, find_faces, read_tracks
from mmfuse_asd.video.crops import mouth_view
from mmfuse_asd.video.cuts import Cuts

LANDMARKS = Preprocessing(inputs=("landmarks",), frame_rate=25)
EVERYTHING = Preprocessing(inputs=("face", "mouth", "landmarks"))
FACE, NOBODY = scene((120, 120, 90)), scene()


def tracks_of(tmp_path, images, preprocessing=LANDMARKS, boxes=None, **settings):
    path = write_video(tmp_path / "a.mkv", images, **settings)
    return sorted(read_tracks(path, preprocessing, boxes), key=lambda track: track.id)


def spans(tracks):
    return [(round(track.times[0], 2), round(track.times[-1], 2)) for track in tracks]


def covered(image):
    """The face hidden by something too small to count as a cut."""
    return cv2.rectangle(image.copy(), (70, 65), (170, 175), (150, 120, 110), -1)


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("moving") / "a.mkv", drifting(3), sound=noise(3))
    return path, next(read_tracks(path, EVERYTHING))


def test_a_moving_face_is_followed_in_every_frame(moving):
    _, track = moving
    np.testing.assert_allclose(track.times, np.arange(75) / 25)
    centres = (track.boxes[:, :2] + track.boxes[:, 2:]) / 2 * [320, 240]
    np.testing.assert_allclose(centres[:, 0], 120 + 20 * track.times, atol=3)
    np.testing.assert_allclose(centres[:, 1], 120, atol=5)
    still = track.clip.landmarks[..., 0] - 20 * track.times[:, None]
    assert still.std(0).max() < 0.5
    assert track.clip.face.shape == (75, 122, 122) and track.clip.mouth_seen.all()
    np.testing.assert_array_equal(track.clip.audio, noise(3))


@pytest.mark.parametrize("box", [None, [0, 0, 1, 1], [0.25, 0.2, 0.75, 0.8]])
def test_given_boxes_give_the_landmarks_of_found_ones(moving, box):
    path, found = moving
    times, boxes = found.times[::-1][::5][::-1], found.boxes[::-1][::5][::-1]
    boxes = boxes if box is None else np.tile(box, (len(times), 1))
    (given,) = read_tracks(path, LANDMARKS, {"x": (times, boxes)})
    np.testing.assert_array_equal(given.times, times)
    np.testing.assert_array_equal(given.boxes, boxes)
    np.testing.assert_allclose(given.clip.times, found.times[4:])
    assert abs(given.clip.landmarks - found.clip.landmarks[4:]).mean() < 0.1


@pytest.mark.parametrize("fps", [10, 15, 30000 / 1001, 60])
def test_any_frame_rate_gives_the_same_clip_and_keeps_its_own_frames(tmp_path, moving, fps):
    (track,) = tracks_of(tmp_path, drifting(3, fps), fps=fps)
    np.testing.assert_allclose(track.times, np.arange(round(3 * fps)) / fps, atol=1e-3)
    assert len(track.clip) >= 73
    np.testing.assert_allclose(track.clip.times, np.arange(len(track.clip)) / 25)
    assert abs(track.clip.landmarks - moving[1].clip.landmarks[: len(track.clip)])[..., :2].mean() < 0.3


def test_a_picture_shown_for_seconds_does_not_end_a_track(tmp_path):
    assert spans(tracks_of(tmp_path, [FACE] * 5, times=[0, 0.04, 4, 4.04, 9])) == [(0, 9)]


def test_mouth_crops_do_not_depend_on_tilt_or_size(tmp_path):
    big = scene((320, 240, 200), size=(640, 480))
    tilted = cv2.warpAffine(big, cv2.getRotationMatrix2D((320, 240), 25, 0.7), (640, 480))
    straight, turned = (tracks_of(tmp_path, [image] * 3, EVERYTHING)[0].clip.mouth[1] for image in (big, tilted))
    assert straight.shape == (88, 88)
    assert np.corrcoef(straight.ravel(), turned.ravel())[0, 1] > 0.9


def test_the_mean_face_is_cropped_as_auto_avsr_does():
    places = np.array([102.0739 + 94.2723j, 156.3613 + 93.5782j, 129.0037 + 135.9034j, 129.3134 + 157.8230j])
    np.testing.assert_allclose(mouth_view(places), [[1, 0, 129.3134 - 44], [0, 1, 157.8230 - 44]], atol=1e-9)
    np.testing.assert_allclose(mouth_view(2j * places)[:, :2], [[0, -2], [2, 0]], atol=1e-9)


def test_a_face_crop_is_the_given_box_in_grey(tmp_path):
    box = np.array([[80, 60, 202, 182]]) / [320, 240, 320, 240]
    (track,) = tracks_of(tmp_path, [FACE], EVERYTHING, {"x": (np.zeros(1), box)})
    assert abs(track.clip.face[0] - cv2.cvtColor(FACE, cv2.COLOR_RGB2GRAY)[60:182, 80:202].astype(int)).mean() < 1.5


def test_a_short_miss_is_bridged_and_a_long_one_ends_the_track(tmp_path):
    tracks = tracks_of(tmp_path, [FACE] * 20 + [covered(FACE)] * 20 + [FACE] * 20 + [covered(FACE)] * 35 + [FACE] * 20)
    assert spans(tracks) == [(0, 2.36), (3.8, 4.56)]
    assert len(tracks[0].times) == 60 and tracks[0].clip.landmarks_seen.all()


def test_mesh_failures_under_a_second_are_filled_and_longer_ones_are_missing(tmp_path):
    images = [FACE] * 20 + [NOBODY] * 23 + [FACE] * 17 + [NOBODY] * 26 + [FACE] * 14
    boxes = {"x": (np.arange(100) / 25, np.tile([0.24, 0.3, 0.51, 0.7], (100, 1)))}
    clip = tracks_of(tmp_path, images, EVERYTHING, boxes)[0].clip
    for values, seen in ((clip.mouth, clip.mouth_seen), (clip.landmarks, clip.landmarks_seen)):
        assert np.flatnonzero(~seen).tolist() == list(range(60, 86))
        assert not values[~seen].any()
    assert abs(clip.landmarks[30] - clip.landmarks[10]).max() < 1
    assert clip.face_seen.all()


@pytest.mark.parametrize(("fps", "before", "after"), [(25, 31, 30), (60, 62, 60), (25, 1, 12), (25, 12, 1)])
def test_a_track_never_crosses_a_cut_and_loses_no_frame_to_it(tmp_path, fps, before, after):
    other = scene((120, 120, 90), backdrop=(230, 200, 40))
    tracks = tracks_of(tmp_path, [FACE] * before + [other] * after, fps=fps)
    assert [len(track.times) for track in tracks] == [before, after]


@pytest.mark.parametrize("look_ahead", [True, False])
def test_steady_change_is_no_cut_but_a_leap_is(look_ahead):
    levels = [0, 8, 28, 58, 98, 138, 178, 208, 218, 218, 218, 30, 30, 30]
    pictures = (Picture.from_rgb(np.full((54, 96, 3), level, np.uint8), n / 25) for n, level in enumerate(levels))
    moments = Pipeline([Cuts(look_ahead=look_ahead)]).run(Moment(picture) for picture in pictures)
    assert [moment.picture.starts_shot for moment in moments] == [n in (0, 11) for n in range(14)]


def test_faces_of_32_px_in_1080p_are_found_anywhere_from_their_first_frame(tmp_path):
    places = [(60, 50), (512, 540), (960, 290), (1400, 790), (1870, 1030)]
    empty = scene(size=(1920, 1080))
    crowd = scene(*[(x, y, 32) for x, y in places], size=(1920, 1080))
    tracks = tracks_of(tmp_path, [empty] * 7 + [crowd] * 23)
    assert spans(tracks) == [(0.28, 1.16)] * 5
    np.testing.assert_allclose(
        [track.boxes[0].reshape(2, 2).mean(0) * [1920, 1080] for track in tracks], places, atol=4
    )


def test_a_large_picture_is_halved_but_keeps_its_coordinates(tmp_path):
    (track,) = tracks_of(tmp_path, [scene((3000, 300, 300), size=(3840, 720))] * 2)
    nose = track.clip.landmarks[0, LANDMARK_POINTS.index(4)]
    np.testing.assert_allclose(nose[:2], [3000, 300], atol=25)


def test_no_face_no_track(tmp_path):
    texture = cv2.resize(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8), (640, 360))
    assert tracks_of(tmp_path, [texture] * 10) == []


def test_late_boxes_are_reached_by_seeking_and_those_past_the_end_are_noted(tmp_path):
    images = (np.full((48, 64, 3), index // 5 + 40, np.uint8) for index in range(300))
    path = write_video(tmp_path / "a.mkv", images, fps=5, sound=noise(60), options={"g": "10", "crf": "1"})
    box = np.tile([0.2, 0.2, 0.8, 0.8], (4, 1))
    boxes = {"a": (np.array([50, 51, 54, 54.2]), box), "b": (np.array([59, 59.8, 61, 62]), box)}
    reader = FaceReader(path, Preprocessing(inputs=("face",)), boxes | {"c": (np.arange(49, 57, 2), box)})
    a, c, b = reader.tracks()
    assert c.clip.times.tolist() == [49, 51, 53, 55]
    np.testing.assert_allclose(a.clip.times, [50, 50.2, 50.4, 50.6, 50.8, 51, 54, 54.2])
    np.testing.assert_allclose(a.clip.face[:, 9, 9], 40 + a.clip.times.astype(int), atol=1)
    assert a.clip.audio_start == 48
    np.testing.assert_array_equal(a.clip.audio, noise(60)[48 * RATE : 58 * RATE])
    assert b.times.tolist() == [59, 59.8]
    assert reader.notes() == [
        "the frame rate is only 5 a second, so speech may be missed",
        "2 of the 4 boxes of track b lie outside the video",
        "the boxes of track c are over 1 s apart, so the frames between them were not used",
    ]
    assert reader.recording.audio.spans[0][0] > 30


@pytest.mark.parametrize(
    ("times", "boxes", "cause"),
    [([0], [[10, 10, 90, 90]], "fractions"), ([1, 0], [[0, 0, 1, 1]] * 2, "rising"), ([0], [[0, 1]], r"\[N, 4\]")],
)
def test_impossible_boxes_are_refused(moving, times, boxes, cause):
    with pytest.raises(InputError, match=cause):
        FaceReader(moving[0], LANDMARKS, {"x": (times, boxes)})


def test_still_images_give_the_clip_of_the_video(moving):
    _, track = moving
    clip = clip_from_images(zip(track.times, drifting(3), track.boxes, strict=True), EVERYTHING)
    assert abs(clip.landmarks - track.clip.landmarks).mean() < 0.3
    assert abs(clip.mouth.astype(int) - track.clip.mouth).mean() < 4
    np.testing.assert_allclose(find_faces(FACE[:239, :319]), track.boxes[:1], atol=0.015)


def test_stopping_early_stops_the_threads(tmp_path):
    crowd = scene((60, 120, 50), (160, 120, 50), (260, 120, 50))
    path = write_video(tmp_path / "a.mkv", [crowd] * 10 + [NOBODY] * 200)
    before = set(threading.enumerate())
    tracks = read_tracks(path, Preprocessing(inputs=(), audio_span="track"))
    next(tracks)
    assert set(threading.enumerate()) > before
    tracks.close()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("no_faces.mp4", []),
        ("crosstalk.avi", [(0, 8), (0, 8)]),
        ("debate_cut.mp4", [(0, 0.6), (0.64, 4.96)]),
        ("debate_wide.mp4", [(0, 30.08), (0, 30.08)]),
    ],
)
def test_real_scenes_give_one_track_for_each_face_and_shot(data_dir, name, expected):
    assert sorted(spans(read_tracks(data_dir / "wild/scenes" / name, LANDMARKS))) == expected
