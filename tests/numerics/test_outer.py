"""Merges and the outer step. A contribution is the published values minus the learner's."""

import pytest
import torch

from farflung.numerics.codecs import CHUNK, CODECS
from farflung.numerics.deltas import apply, encode
from farflung.numerics.merge import measure
from farflung.schema.errors import CorruptError
from farflung.schema.settings import Settings
from numerics.fragments import PLAIN_MEAN, noise, shape_of, state_of, take_step

PLAIN_RDA = PLAIN_MEAN.model_copy(update={"merge": "rda"})


def padded(*values):
    return torch.tensor([*values, *[0.0] * (64 - len(values))])


def merged_change(settings, changes, shares=None, clips=None, shape=None):
    state = state_of(torch.zeros_like(changes[0]), shape=shape)
    take_step(state, settings, [encode(change.clone(), "fp32") for change in changes], shares, clips)
    return -state.values.parameters


def test_learners_at_08_and_04_weighted_three_to_one_give_07():
    state = state_of(torch.ones(64))
    take_step(state, PLAIN_MEAN, [encode(torch.full((64,), 1 - at), "fp32") for at in (0.8, 0.4)], [0.75, 0.25])
    assert state.values.parameters.tolist() == pytest.approx([0.7] * 64)


def test_nesterov_worked_by_hand():
    state, seen = state_of(torch.ones(64)), []
    settings = PLAIN_MEAN.model_copy(update={"outer_lr": 0.5, "outer_momentum": 0.9})
    for change in (0.2, 0.1):
        take_step(state, settings, [encode(torch.full((64,), change), "fp32")])
        seen.append(state.values.parameters[0].item())
    assert seen == pytest.approx([1 - 0.5 * (0.2 + 0.9 * 0.2), 0.81 - 0.5 * (0.1 + 0.9 * 0.28)])


@pytest.mark.parametrize(("lr", "momentum"), [(0.7, 0.9), (0.5, 0.6), (1.0, 0.0)])
def test_the_outer_step_is_torchs_nesterov_sgd(lr, momentum):
    state, reference = state_of(noise(256)), torch.nn.Parameter(noise(256))
    sgd = torch.optim.SGD([reference], lr=lr, momentum=momentum, nesterov=momentum > 0)
    settings = PLAIN_MEAN.model_copy(update={"outer_lr": lr, "outer_momentum": momentum})
    for number in range(10):
        first, second = noise(256, 2 * number + 1), noise(256, 2 * number + 2)
        reference.grad = 0.25 * first + 0.75 * second
        sgd.step()
        take_step(state, settings, [encode(first, "fp32"), encode(second, "fp32")], [0.25, 0.75])
    torch.testing.assert_close(state.values.parameters, reference.detach(), atol=1e-5, rtol=1e-5)


def test_the_rates_that_auto_chose_are_recorded_and_replay_exactly():
    state, replica, reference = state_of(noise(256)), state_of(noise(256)), state_of(noise(256))
    momenta = []
    for base in range(6):
        payloads = [encode(noise(256, 2 * base + number), "int4") for number in (1, 2)]
        step = take_step(state, Settings(sync_every=500), payloads, base=base)
        replica.replay(step.outer_step, step.sources, step.update)
        explicit = Settings(outer_lr=step.outer_step.outer_lr, outer_momentum=step.outer_step.outer_momentum)
        assert take_step(reference, explicit, payloads).update == step.update
        momenta.append(step.outer_step.outer_momentum)
    assert (replica.values.hash(), replica.outer_hash()) == (state.values.hash(), state.outer_hash())
    assert momenta == pytest.approx([0, 0.1875, 0.375, 0.5625, 0.75, 0.75])


@pytest.mark.parametrize(
    ("changes", "shares", "expected"),
    [
        pytest.param([(3, 0), (0, 1)], [0.5, 0.5], (2**0.5, 2**0.5), id="length and direction apart"),
        pytest.param([(4, 0), (0, 8)], [0.75, 0.25], (15 / 10**0.5, 5 / 10**0.5), id="weighted"),
        pytest.param([(1, 0), (3, 0)], [0.5, 0.5], (2, 0), id="parallel"),
        pytest.param([(3, 4), (0, 0)], [0.5, 0.5], (1.5, 2), id="a zero vector has length but no direction"),
        pytest.param([(0, 0), (0, 0)], [0.5, 0.5], (0, 0), id="all zero"),
        pytest.param([(1, 2), (-1, -2)], [0.5, 0.5], (0, 0), id="cancelling"),
        pytest.param([(3, 4)], [1.0], (3, 4), id="alone"),
    ],
)
def test_rda_worked_by_hand(changes, shares, expected):
    result = merged_change(PLAIN_RDA, [padded(*change) for change in changes], shares)
    torch.testing.assert_close(result, padded(*expected))


def test_rda_does_not_blow_up_what_is_left_of_nearly_cancelling_vectors():
    assert merged_change(PLAIN_RDA, [padded(1, 1e-6), padded(-1, 1e-6)]).norm() < 1e-3


def test_rda_runs_over_each_tensor_and_embeddings_take_the_mean():
    changes = [torch.cat([padded(3, 0)] * 2), torch.cat([padded(0, 1)] * 2)]
    result = merged_change(PLAIN_RDA, changes, shape=shape_of(2, 2, embeddings=[0]))
    torch.testing.assert_close(result, torch.cat([padded(1.5, 0.5), padded(2**0.5, 2**0.5)]))


@pytest.mark.parametrize("settings", [PLAIN_MEAN, PLAIN_RDA])
def test_a_clipped_contribution_counts_at_its_clipped_size(settings):
    result = merged_change(settings, [padded(1), padded(300)], clips=[1, 0.01])
    torch.testing.assert_close(result, padded(2))


def test_more_contributions_than_are_read_at_once():
    changes = [noise(128, seed) for seed in range(40)]
    torch.testing.assert_close(merged_change(PLAIN_MEAN, changes), torch.stack(changes).mean(dim=0))


def test_a_hundred_small_outer_steps_add_up_under_int4():
    state, settings = state_of(torch.ones(64)), PLAIN_MEAN.model_copy(update={"download_codec": "int4"})
    change = torch.full((64,), 1e-4)
    change[0] = 1e-2  # on this block's scale, each of the other steps alone rounds to zero
    for _ in range(100):
        take_step(state, settings, [encode(change.clone(), "fp32")])
    assert state.values.parameters[1:].tolist() == pytest.approx([0.99] * 63, abs=1e-3)
    torch.testing.assert_close(state.values.parameters + state.residual, 1 - 100 * change)


@pytest.mark.parametrize("codec", CODECS)
def test_a_replica_and_a_replay_on_other_threads_are_the_same_to_the_bit(codec):
    buffers = [torch.ones(5), torch.tensor([1])]
    shape = shape_of(CHUNK + 100, 70, buffers=buffers)
    live, replayed, replica = (state_of(noise(shape.numel), buffers, shape) for _ in range(3))
    threads = torch.get_num_threads()
    try:
        for number in range(3):
            sent = [
                encode(noise(shape.numel, 3 * number + n), codec, {0: noise(5, n), 1: torch.tensor([number + n])})
                for n in (1, 2, 3)
            ]
            torch.set_num_threads(1)
            step = take_step(live, Settings(download_codec=codec), sent, [0.5, 0.3, 0.2])
            torch.set_num_threads(2)
            replayed.replay(step.outer_step, step.sources, step.update)
            apply(step.update, shape, replica.values)
            assert live.values.hash() == replayed.values.hash() == replica.values.hash()
            assert live.outer_hash() == replayed.outer_hash()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("codec", CODECS)
def test_the_merge_is_the_mean_of_what_the_learners_believe_they_sent(codec):
    changes = [noise(640, seed) for seed in (1, 2)]
    errors = [change.clone() for change in changes]
    state = state_of(torch.zeros(640))
    take_step(state, PLAIN_MEAN, [encode(error, codec) for error in errors], [0.3, 0.7])
    expected = 0.3 * (changes[0] - errors[0]) + 0.7 * (changes[1] - errors[1])
    torch.testing.assert_close(-state.values.parameters, expected, atol=2e-4, rtol=0)


def test_a_replay_with_the_wrong_contributions_changes_nothing():
    step = take_step(state_of(noise(64)), Settings(), [encode(noise(64, 1), "int4")])
    state = state_of(noise(64))
    with pytest.raises(CorruptError, match="coefficients"):
        state.replay(step.outer_step, step.sources * 2, step.update)
    assert torch.equal(state.values.parameters, noise(64))


def merged_buffer(published, sent, shares):
    state = state_of(torch.zeros(64), [published])
    payloads = [encode(torch.zeros(64), "int4", {} if buffer is None else {0: buffer}) for buffer in sent]
    step = take_step(state, Settings(outer_lr=5, outer_momentum=0.9), payloads, shares)
    replica = state_of(torch.zeros(64), [published]).values
    apply(step.update, state.shape, replica)
    assert replica.hash() == state.values.hash()
    return replica.buffers[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_variance_takes_the_mean_without_momentum_and_so_stays_positive(dtype):
    sent = [torch.tensor([1e-6], dtype=dtype), torch.tensor([5e-6], dtype=dtype)]
    assert merged_buffer(torch.ones(1, dtype=dtype), sent, [0.75, 0.25]).item() == pytest.approx(2e-6, rel=0.01)


def test_a_learner_that_left_a_buffer_alone_votes_for_its_published_value():
    assert merged_buffer(torch.ones(1), [torch.tensor([5.0]), None], [0.25, 0.75]).item() == 2


def test_unchanged_entries_pass_as_they_are():
    published = torch.tensor([-torch.inf, torch.nan, 0.1, 1.0])
    sent = [torch.tensor([-torch.inf, torch.nan, 0.1, moved]) for moved in (2.0, 4.0)]
    expected = torch.tensor([-torch.inf, torch.nan, 0.1, 3.0])
    torch.testing.assert_close(merged_buffer(published, sent, [0.5, 0.5]), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("light", "heavy"), [([2**62 + 1], [2**62 + 3]), ([True, False], [False, True])])
def test_exact_buffers_come_from_the_heaviest_contributor(light, heavy):
    sent = [torch.tensor(light), torch.tensor(heavy)]
    assert merged_buffer(torch.zeros_like(sent[0]), sent, [0.4, 0.6]).tolist() == heavy


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_change_that_is_not_finite_has_no_measure(codec, bad):
    change = noise(128)
    change[70] = bad
    assert measure(encode(change, codec), shape_of(128), []) is None


def test_a_buffer_that_turns_infinite_has_no_measure():
    payload = encode(torch.zeros(64), "int4", {0: torch.tensor([torch.inf])})
    assert measure(payload, shape_of(64, buffers=[torch.ones(1)]), [torch.ones(1)]) is None


def test_the_measure_is_each_pieces_norm():
    payload = encode(torch.cat([padded(3, 4), padded(5, 12)]), "fp32")
    assert measure(payload, shape_of(2, 2), []).tolist() == [5, 13]
