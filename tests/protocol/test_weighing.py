import pytest

from farflung.protocol.weighing import merit, shares
from farflung.schema.settings import Settings


@pytest.mark.parametrize(("weighting", "expected"), [("tokens_squared_per_step", 2500), ("tokens", 100), ("equal", 1)])
def test_the_weightings(weighting, expected):
    assert merit(Settings(weighting=weighting), steps=4, tokens=100) == expected


def test_the_largest_admin_weights_do_not_overflow():
    assert shares([3e30, 1e30], [1e308, 1e308]) == pytest.approx([0.75, 0.25])
