import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.data.video.sampling import evaluation_clips, training_clip


@pytest.fixture
def golden(golden_dir):
    return json.loads((golden_dir / 'uni_perceiver_data.json').read_text())


@pytest.mark.golden
@pytest.mark.parametrize('order', ['v1', 'v2'])
def test_evaluation_clips_match_upstream(golden, order):
    for case in golden['test_clips']:
        keys = 'num_frames', 'fps', 'FRAMES_PER_CLIP', 'STRIDE', 'NUM_VIEWS', 'MULTI_VEIW_NUM'
        assert evaluation_clips(*(case[key] for key in keys), order == 'v2').tolist() == case[order]


@pytest.mark.golden
def test_training_clips_match_upstream(golden):
    torch.manual_seed(0)
    for case in golden['train_clips']:
        settings = [case[key] for key in ('num_frames', 'fps', 'FRAMES_PER_CLIP', 'STRIDE')]
        clips = {tuple(training_clip(*settings)) for _ in range(20 * (case['max_offset'] + 1))}
        assert {clip[0] for clip in clips} == set(range(case['max_offset'] + 1))
        assert list(max(clips)) == case['indices_at_max_offset']


def test_a_short_video_starts_again_and_no_start_is_negative():
    assert training_clip(3, 30, 5, 2).tolist() == [0, 2, 1, 0, 2]
    assert evaluation_clips(3, 30, 4, 1, 2, 1).tolist() == [[0, 1, 2, 0]] * 2


@given(st.integers(1, 2000), st.floats(1, 120), st.integers(1, 16), st.integers(4, 64), st.integers(1, 4))
def test_frames_exist_and_run_forwards_where_they_fit(length, rate, frames, stride, count):
    clips = np.vstack(
        [
            training_clip(length, rate, frames, stride),
            evaluation_clips(length, rate, frames, stride, 3, count),
        ]
    )
    assert clips.shape == (1 + 3 * count, frames)
    assert clips.min() >= 0 and clips.max() < length
    if length > frames * stride * rate / 30 + 1:
        assert (np.diff(clips) >= 0).all()
