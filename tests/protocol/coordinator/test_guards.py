"""Unless a test says otherwise, the usual norm is 1, that of the weights 30, and the limit 4."""

import pytest

from farflung.protocol.coordinator.guards import Measured, screen

USUAL = [(1.0, 20)] * 3


def judge(norms, recent=USUAL, limit=4.0):
    return screen({name: Measured(norm, 20, 640, weights_norm=30.0) for name, norm in norms.items()}, recent, limit)


def untouched(screening):
    return not (screening.rejected or screening.clipped or screening.credited_tokens or screening.buffers_dropped)


@pytest.mark.parametrize(("sound", "diverged"), [(2, 1), (2, 2), (1, 3), (0, 1), (0, 4)])
def test_diverged_learners_are_rejected_however_many_agree(sound, diverged):
    screening = judge({f"ok{n}": 1.2 for n in range(sound)} | {f"bad{n}": 5000.0 for n in range(diverged)})
    assert sorted(screening.rejected) == [f"bad{n}" for n in range(diverged)]
    assert (screening.clipped, screening.recent[-1]) == ({}, (1.2, 20) if sound else (1.0, 20))


def test_half_of_the_learners_cannot_diverge_unnoticed_in_the_first_round():
    assert sorted(judge({"a": 1, "b": 1, "c": 5000, "d": 5000}, recent=()).rejected) == ["c", "d"]


@pytest.mark.parametrize("others", [["a"], ["a", "b"], ["a", "b", "c"]])
def test_unusual_work_is_kept_and_bounded_however_often_it_comes(others):
    recent, unusual = USUAL, {f"new{n}": 20.0 for n in range(len(others))}
    for _ in range(30):
        screening = judge(dict.fromkeys(others, 1.0) | unusual, recent)
        assert (screening.rejected, screening.clipped) == ({}, dict.fromkeys(unusual, 0.2))
        recent = screening.recent


@pytest.mark.parametrize("learners", [1, 2, 4])
def test_a_healthy_warm_up_is_left_alone(learners):
    recent = ()
    for interval in range(50):
        screening = judge({f"l{n}": 1e-6 * (interval + 0.5) * (1 + n / 4) for n in range(learners)}, recent)
        assert untouched(screening)
        recent = screening.recent


def test_a_jump_that_most_learners_share_is_accepted():
    assert untouched(judge({"a": 1.0, "b": 25.0, "c": 25.0}))


def test_a_lone_learner_whose_steps_grew_for_good_is_soon_unclipped():
    recent, clipped = USUAL, []
    for _ in range(4):
        screening = judge({"a": 25.0}, recent)
        recent = screening.recent
        clipped.append(screening.clipped.get("a", 1))
    assert clipped == [4 / 25, 16 / 25, 1, 1]


def test_a_learner_that_hardly_moves_does_not_hold_a_sound_one_down():
    recent = ()
    for norm in [0.01] * 10 + [1.0] * 20:
        screening = judge({"idle": 1e-7, "sound": norm}, recent)
        recent = screening.recent
    assert untouched(screening)


def test_size_is_judged_per_step_and_peers_that_stood_still_set_no_standard():
    assert untouched(screen({"a": Measured(1.0, 1), "b": Measured(1.0, 1), "fast": Measured(40.0, 40)}, (), 4))
    assert untouched(judge({"a": 0.0, "b": 0.0, "c": 1.0}, ()))


def test_the_limit_is_a_setting():
    norms = {"a": 1.0, "b": 1.0, "c": 40.0}
    assert untouched(judge(norms, limit=50)) and untouched(judge(norms | {"c": 1e9}, limit=None))
    assert judge(norms | {"c": 3.0}, limit=1.5).clipped == {"c": 0.5}


@pytest.mark.parametrize(("batch", "credited"), [(8, {}), (16, {}), (17, {"c": 4 * 640}), (10**6, {"c": 4 * 640})])
def test_a_batch_is_believed_up_to_the_square_of_the_limit(batch, credited):
    measured = {name: Measured(1.0, 20, 640 * factor) for name, factor in (("a", 1), ("b", 1), ("c", batch))}
    assert screen(measured, USUAL, 4).credited_tokens == credited


@pytest.mark.parametrize(
    ("growths", "dropped"),
    [((1, 1, 50), ""), ((1, 1, 1e4), "c"), ((1, 1e30, 1e30), "bc"), ((1e6, 1e6), ""), ((1e6,), ""), ((1e30,), "a")],
)
def test_buffers_that_explode_are_left_out_and_the_rest_is_kept(growths, dropped):
    measured = {name: Measured(1.0, 20, buffer_growth=growth) for name, growth in zip("abc", growths, strict=False)}
    screening = screen(measured, USUAL, 4)
    assert (screening.buffers_dropped, screening.rejected) == (set(dropped), {})
