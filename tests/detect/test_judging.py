import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmfuse_asd import Track
from mmfuse_asd.scoring.judging import SHORTEST, Judging, judge
from mmfuse_asd.scoring.scene import Scene, Scores

TIMES = np.arange(100) / 25


def steady(*probabilities):
    return [face[50] for face in judge([Scores(TIMES, np.full(100, value)) for value in probabilities])]


def wandering(seed, fps, first=0, frames=150):
    times = (first + np.arange(frames)) / fps
    values = np.random.default_rng(seed).normal(0, 6, frames)
    return Track(str(seed), times, np.zeros((frames, 4)), 1 / (1 + np.exp(-values)))


def test_a_doubtful_face_gives_way_to_a_sure_one():
    assert steady(0.65)[0] > 0.5 > steady(0.65, 0.999)[0]


def test_two_sure_faces_talk_at_once():
    assert min(steady(0.9, 0.999, 0.01)[:2]) > 0.5


def test_nobody_is_made_to_speak():
    assert max(steady(0.1, 0, 0)) < 0.5


def test_a_face_has_no_rival_in_one_that_is_out_of_view():
    own, away = Scores(TIMES, np.full(100, 0.6)), Scores(np.array([-1, -0.96, 5, 5.04]), np.ones(4))
    np.testing.assert_array_equal(judge([own, away])[0], judge([own])[0])


@given(seed=st.integers(0, 999), fps=st.sampled_from([12, 25, 30000 / 1001, 60]))
def test_no_turn_or_pause_flickers(seed, fps):
    tracks = [wandering(seed + index, fps) for index in range(2)]
    tracks[0].speaking = judge([Scores(track.times, track.speaking) for track in tracks])[0]
    edges = [edge for turn in tracks[0].turns for edge in turn if 0 < edge < tracks[0].times[-1]]
    assert (np.diff(edges) >= SHORTEST - 0.001).all()


@given(spans=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 150)), max_size=3), step=st.floats(0.1, 9))
def test_the_judgement_does_not_depend_on_how_scores_arrive(spans, step):
    tracks = [wandering(seed, 25, *span) for seed, span in enumerate(spans)]
    stage, scenes, since = Judging(live=False), [], -1
    for until in [*np.arange(0, 15, step), math.inf]:
        scenes += stage.push(Scene(until, [track.between(since, until) for track in tracks], None, {}))
        since = until
    for track, expected in zip(tracks, judge([Scores(track.times, track.speaking) for track in tracks]), strict=True):
        joined = Track.join([part for scene in scenes for part in scene.tracks if part.id == track.id])
        np.testing.assert_array_equal(joined.times, track.times)
        np.testing.assert_allclose(joined.speaking, expected, atol=1e-9)


def test_given_rows_that_come_late_are_kept():
    stage, track = Judging(live=False), wandering(0, 25)
    assert stage.push(Scene(20, [], None, {}))[0].tracks == []
    assert len(stage.push(Scene(21, [track], None, {}))[0].tracks[0].times) == 150
