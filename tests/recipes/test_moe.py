import copy
from itertools import islice

import pytest
import torch

from farflung_services.recipes.catalog import load_recipe
from farflung_services.recipes.moe import BALANCE, CHOSEN, EXPERTS, Experts


def test_masking_equals_sending_each_token_to_its_chosen_experts_alone():
    torch.manual_seed(0)
    layer, tokens = Experts(8), torch.randn(3, 5, 8)
    ups, downs = layer.up.weight.chunk(EXPERTS), layer.down.weight.chunk(EXPERTS, dim=1)
    for token, mixed in zip(tokens.flatten(0, 1), layer(tokens).flatten(0, 1), strict=True):
        logits, chosen = layer.router(token).topk(CHOSEN)
        outputs = torch.stack([downs[expert] @ (ups[expert] @ token).relu() for expert in chosen])
        torch.testing.assert_close(mixed, logits.softmax(dim=0) @ outputs)


def test_uneven_routing_adds_to_the_training_loss_only():
    recipe = load_recipe("moe")
    model, batch = recipe.build_model(), next(recipe.batches(0))
    for block in model.blocks:
        torch.nn.init.zeros_(block.mlp.down.weight)  # so that routing cannot change the predictions
        torch.nn.init.zeros_(block.mlp.router.weight)
        torch.nn.init.ones_(block.mlp_norm.bias)
    even, held_out = recipe.loss(model, batch).item(), recipe.evaluate(model)
    torch.nn.init.ones_(model.blocks[0].mlp.router.weight[:CHOSEN])
    assert recipe.loss(model, batch).item() - even == pytest.approx(BALANCE * (EXPERTS / CHOSEN - 1), abs=1e-4)
    assert recipe.evaluate(model) == held_out


def test_a_little_training_lowers_the_held_out_loss_and_moves_the_routers():
    recipe = load_recipe("moe")
    model = recipe.build_model()
    optimizer = recipe.build_optimizer(model)
    for batch in islice(recipe.batches(0), 40):
        optimizer.zero_grad()
        recipe.loss(model, batch).backward()
        optimizer.step()
    assert all(block.mlp.router.weight.grad.any() for block in model.blocks)
    assert recipe.evaluate(copy.deepcopy(model))["loss"] < 3.5
