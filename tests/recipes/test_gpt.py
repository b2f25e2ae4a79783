import math
from itertools import islice

import pytest
import torch

from farflung.schema.errors import UsageError
from farflung_services.recipes.catalog import load_recipe
from farflung_services.recipes.corpus import MIN_BYTES
from farflung_services.recipes.training import train


@pytest.fixture(scope="module")
def recipe():
    return load_recipe("GPT")


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"'bert'.*gpt"):
        load_recipe("bert")


def test_the_model_follows_its_seed_alone_and_ties_its_embeddings(recipe):
    state = torch.get_rng_state()
    first, same, other = (recipe.build_model(seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.head.weight, same.head.weight) and not torch.equal(first.head.weight, other.head.weight)
    assert first.head.weight is first.embedding.weight


def test_the_model_cannot_see_ahead(recipe):
    model, (text, _) = recipe.build_model(), next(recipe.batches(0))
    torch.testing.assert_close(model(text)[:, :10], model(text[:, :10]))


def test_batches_carry_on_from_their_saved_state_and_differ_between_seeds(recipe):
    batches, restored = recipe.batches(2**62), recipe.batches(0)
    seen = [next(batches) for _ in range(3)]
    restored.load_state_dict(batches.state_dict())
    assert torch.equal(next(restored)[0], next(batches)[0])
    assert not any(torch.equal(ours[0], theirs[0]) for theirs in islice(recipe.batches(1), 3) for ours in seen)
    inputs, targets = seen[0]
    assert torch.equal(inputs[:, 1:], targets[:, :-1]) and recipe.tokens(seen[0]) == recipe.tokens_per_step


def test_the_schedule_warms_up_decays_and_is_never_zero(recipe):
    factors = [recipe.schedule(percent / 100) for percent in range(120)]
    peak = factors.index(1.0)
    assert factors[: peak + 1] == sorted(factors[: peak + 1]) and factors[peak:] == sorted(factors[peak:], reverse=True)
    assert 0 < peak < 10 and min(factors) > 0


def test_a_little_training_lowers_the_held_out_loss(recipe):
    model = recipe.build_model()
    optimizer, before = recipe.build_optimizer(model), recipe.evaluate(model)
    assert before == recipe.evaluate(model) and before["loss"] == pytest.approx(math.log(256), abs=0.3)
    for batch in islice(recipe.batches(0), 60):
        recipe.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert recipe.evaluate(model)["loss"] < 3.2 and model.training


def test_the_shortest_text_will_do_and_even_an_untrained_sample_is_printable(tmp_path):
    path = tmp_path / "short.txt"
    path.write_bytes(b"x" * MIN_BYTES)
    recipe = load_recipe(data=path)
    model = recipe.build_model()
    assert math.isfinite(recipe.evaluate(model)["loss"] + recipe.loss(model, next(recipe.batches(0))).item())
    text = recipe.sample(model).replace("\n", "")
    assert text and text.isprintable()


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_an_unusable_device_is_refused_before_joining(recipe, device):
    with pytest.raises(UsageError, match=device):
        train(recipe, store=None, redis=None, device=device)
