from collections import Counter

from farflung.core.sharing import UNLIMITED, share_fragments


def test_shares_are_even_and_do_not_depend_on_the_order_of_the_leases():
    owners = share_fragments(16, dict.fromkeys("abc", UNLIMITED))
    assert sorted(owners) == list(range(16))
    assert sorted(Counter(owners.values()).values()) == [5, 5, 6]
    assert owners == share_fragments(16, dict.fromkeys("cba", UNLIMITED))


def test_capacities_hold_even_if_fragments_go_unowned():
    assert Counter(share_fragments(8, {"a": 1, "b": UNLIMITED, "c": 0}).values()) == {"a": 1, "b": 7}
    assert len(share_fragments(8, {"a": 2, "b": 3})) == 5
    assert share_fragments(8, {}) == {}


def test_few_fragments_move_when_a_synchronizer_joins():
    before, after = (share_fragments(64, dict.fromkeys(names, UNLIMITED)) for names in ("abc", "abcd"))
    assert 16 <= sum(before[fragment] != after[fragment] for fragment in before) <= 24
