from collections import Counter

from farflung.protocol.coordinator.sharing import UNLIMITED, inheritance, share_fragments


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


def test_a_standby_follows_all_that_one_failure_could_bring_it_within_its_room():
    capacities = dict.fromkeys("abcd", UNLIMITED)
    held = {index for index, owner in share_fragments(32, capacities).items() if owner == "a"}
    followed = set(inheritance(32, capacities, "a"))
    assert not followed & held and len(followed | held) < 32
    for failed in "bcd":
        after = share_fragments(32, {name: room for name, room in capacities.items() if name != failed})
        assert {index for index, owner in after.items() if owner == "a"} <= followed | held
    assert len(inheritance(32, capacities | {"a": 10}, "a")) == 2
    assert inheritance(32, capacities | {"a": 0}, "a") == inheritance(32, {"a": UNLIMITED}, "a") == []
