from farflung.protocol.tokens import KEPT_ABSENT, Counter, Estimate
from farflung.schema.messages import Heartbeat
from farflung.schema.records import TokenCount


def beat(learner, tokens, incarnation=1, recorded=0):
    return Heartbeat(
        learner=learner, incarnation=incarnation, serial=0, state="active", tokens=tokens, tokens_recorded=recorded
    )


def counting(*beats):
    counter = Counter()
    for heartbeat in beats:
        counter.hear(heartbeat)
    return counter


def test_repeated_and_reordered_heartbeats_count_once():
    assert counting(beat("a", 30), beat("b", 5), beat("a", 10), beat("a", 30)).total == 35


def test_a_restart_counts_neither_its_restored_tokens_nor_its_predecessor_again():
    assert counting(beat("a", 100), beat("a", 90, incarnation=2, recorded=80), beat("a", 100)).total == 110


def test_a_successor_comes_to_one_count_whether_it_hears_the_record_or_the_learner_first():
    record, heartbeat = TokenCount(total=1000, counted={"a": (1, 90)}), beat("a", 100, recorded=80)
    early, late = counting(heartbeat), Counter()
    early.absorb(record)
    late.absorb(record)
    late.hear(heartbeat)
    assert early.total == late.total == 1010


def test_two_synchronizers_that_heard_different_things_agree_after_an_exchange():
    one, other = counting(beat("a", 50), beat("b", 10)), counting(beat("a", 20), beat("b", 40))
    for _ in range(2):
        one.absorb(other.token_count("ab"))
        other.absorb(one.token_count("ab"))
    assert one.total == other.total == 90


def test_a_synchronizer_keeps_the_tokens_of_a_learner_that_the_other_has_not_heard():
    one, other = counting(beat("a", 50), beat("new", 10)), counting(beat("a", 80))
    one.absorb(other.token_count(["a"]))
    one.hear(beat("a", 80))
    one.hear(beat("new", 10))
    assert one.total == 90


def test_a_bare_total_is_taken_to_include_everyone():
    counter = counting(beat("a", 100))
    counter.absorb(TokenCount(total=100))
    assert counter.total == 100


def test_only_a_rollback_lowers_the_count():
    counter = counting(beat("a", 100))
    counter.absorb(TokenCount(total=10))
    assert counter.total == 100
    counter.absorb(TokenCount(generation=3, total=40))
    counter.absorb(TokenCount(total=500))
    counter.hear(beat("a", 105))
    assert counter.total == 45


def test_a_forgotten_learner_that_returns_is_not_counted_twice():
    counter = counting(*(beat(f"l{n}", 10) for n in range(100)))
    assert len(counter.token_count(["l1"]).counted) == KEPT_ABSENT + 1
    counter.hear(beat("l0", 15, recorded=10))
    assert counter.total == 1005


def test_the_estimate_extrapolates_the_others_and_falls_only_on_a_rollback():
    estimate = Estimate("a", 1)
    for own in (100, 200):
        estimate.absorb(TokenCount(total=3 * own, counted={"a": (1, own)}))
    assert (estimate.value(250), estimate.at_least(250), estimate.recorded) == (750, 650, 200)
    estimate.absorb(TokenCount(total=650, counted={"a": (1, 250)}))
    assert estimate.value(250) == 750
    estimate.absorb(TokenCount(generation=1, total=40, counted={"a": (1, 250)}))
    assert estimate.value(250) == 40


def test_the_estimate_does_not_count_restored_tokens_again():
    estimate = Estimate("a", 2)
    estimate.start_from(80)
    estimate.absorb(TokenCount(total=300, counted={"a": (1, 100)}))
    assert estimate.value(90) == 310


def restarted(tokens, recorded, state="active"):
    return Heartbeat(learner="a", incarnation=2, serial=1, state=state, tokens=tokens, tokens_recorded=recorded)


def test_tokens_restored_from_a_save_are_not_counted_again():
    counter = Counter()
    counter.absorb(TokenCount(total=900, counted={"a": (1, 900)}))
    counter.hear(restarted(0, 0, "joining"))
    earlier = counter.token_count(["a"])
    counter.hear(restarted(910, 900))
    counter.absorb(earlier)
    assert counter.total == 910


def test_a_successor_counts_the_tokens_that_only_its_predecessors_lease_held():
    counter = Counter()
    counter.absorb(TokenCount(total=500, counted={"a": (2, 500)}))
    counter.hear(restarted(620, 600))
    assert counter.total == 620
