"""The reference recipes, by name."""

from collections.abc import Callable
from pathlib import Path

from farflung.schema.errors import UsageError
from farflung_services.recipes.gpt import GPTRecipe
from farflung_services.recipes.moe import MoERecipe
from farflung_services.recipes.recipe import Recipe
from farflung_services.recipes.vit import ViTRecipe

__all__ = ["RECIPES", "Recipe", "load_recipe"]

RECIPES: dict[str, Callable[[Path | None], Recipe]] = {"gpt": GPTRecipe, "moe": MoERecipe, "vit": ViTRecipe}


def load_recipe(name: str = "gpt", data: Path | None = None) -> Recipe:
    build = RECIPES.get(name.strip().lower())
    if build is None:
        raise UsageError(f"there is no recipe named {name!r}; choose from: {', '.join(RECIPES)}")
    return build(data)
