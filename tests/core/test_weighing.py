import pytest

from farflung.core.settings import Settings
from farflung.core.weighing import merit, screen, shares

USUAL = [(1.0, 20)] * 3


@pytest.mark.parametrize(("weighting", "expected"), [("tokens_squared_per_step", 2500), ("tokens", 100), ("equal", 1)])
def test_the_weightings(weighting, expected):
    assert merit(Settings(weighting=weighting), steps=4, tokens=100) == expected


def test_the_largest_admin_weights_do_not_overflow():
    assert shares([3e30, 1e30], [1e308, 1e308]) == pytest.approx([0.75, 0.25])


def test_an_outlier_among_three_is_rejected_and_leaves_no_trace():
    screening = screen({"a": (1.0, 20), "b": (1.2, 20), "c": (50.0, 20)}, USUAL)
    assert (list(screening.rejected), screening.clipped, screening.recent[-1]) == (["c"], {}, (1.2, 20))


def test_an_outlier_among_two_is_clipped_however_often_it_comes():
    recent = USUAL
    for _ in range(20):
        screening = screen({"a": (1.0, 20), "b": (300.0, 20)}, recent)
        assert (screening.rejected, screening.clipped) == ({}, {"b": 0.01})
        recent = screening.recent


@pytest.mark.parametrize("learners", [1, 2, 4])
def test_a_healthy_warm_up_is_neither_rejected_nor_clipped(learners):
    recent = ()
    for interval in range(50):
        norm = 1e-6 * (interval + 0.5)
        screening = screen({f"l{n}": (norm * (1 + n / 4), 20) for n in range(learners)}, recent)
        assert (screening.rejected, screening.clipped) == ({}, {})
        recent = screening.recent


def test_a_jump_that_all_peers_share_is_accepted():
    screening = screen(dict.fromkeys("abc", (100.0, 20)), USUAL)
    assert (screening.rejected, screening.clipped) == ({}, {})


def test_a_lone_learner_whose_steps_grew_for_good_is_soon_unclipped():
    recent, clipped = USUAL, []
    for _ in range(5):
        screening = screen({"a": (100.0, 20)}, recent)
        recent = screening.recent
        clipped.append(bool(screening.clipped))
    assert clipped == [True, True, True, False, False]


def test_size_is_judged_per_step_and_peers_that_stood_still_set_no_standard():
    assert screen({"a": (1.0, 1), "b": (1.0, 1), "fast": (40.0, 40)}, ()).rejected == {}
    assert screen({"a": (0.0, 20), "b": (0.0, 20), "c": (1.0, 20)}, ()).rejected == {}
