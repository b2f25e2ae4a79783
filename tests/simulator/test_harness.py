"""The harness itself: its links, and what it can do to a process."""

import logging

import pytest

from farflung.schema.errors import UnavailableError
from farflung.schema.settings import parse_settings
from farflung_services.simulator.harness.links import TIMEOUT_S, Link
from farflung_services.simulator.harness.programs import Learner, SynchronizerProgram, tiny_model
from farflung_services.simulator.harness.store import MemoryStore
from farflung_services.simulator.harness.world import UnexpectedError, World


@pytest.fixture
def world():
    with World(parse_settings({"sync_every": 10, "fragments": 1})) as world:
        yield world


def transfer(world, link, request, at_s=0.0):
    """Make a request from a new process. The returned list gets the time at which it ends, and any error."""
    ended = []

    def program(process, ledger, channel):
        process.sleep(at_s)
        try:
            request(MemoryStore(world.bucket, process, link))
        except UnavailableError as error:
            ended.append(error)
        ended.append(world.now)

    world.start("client", program)
    return ended


def put(size):
    return lambda store: store.put(f"object-{size}", bytes(size))


def test_a_request_takes_a_round_trip_and_the_time_for_its_bytes(world):
    link = Link(latency_s=0.25, up_bytes_per_s=100, down_bytes_per_s=400)
    up, down = transfer(world, link, put(200)), transfer(world, link, lambda store: store.get("object-200", 200), 5)
    world.run(10)
    assert up + down == pytest.approx([2.5, 6.0])


def test_transfers_share_the_bandwidth_while_they_overlap(world):
    link = Link(up_bytes_per_s=100)
    long, short = transfer(world, link, put(400)), transfer(world, link, put(100), at_s=1)
    world.run(10)
    assert short + long == pytest.approx([3, 5])


def test_a_change_of_bandwidth_counts_for_a_transfer_that_is_under_way(world):
    link = Link(up_bytes_per_s=100)
    ended = transfer(world, link, put(400))
    for link.up.bytes_per_s in (100, 0, 600):
        world.run(1)
    assert ended == pytest.approx([2.5])


def test_a_cut_link_times_out_and_a_retry_gets_through_once_it_is_mended(world):
    link = Link()
    link.cut = True
    failed = transfer(world, link, put(1))
    world.run(20)
    assert isinstance(failed[0], UnavailableError) and "object-1" not in world.bucket
    retried = transfer(world, link, put(1))
    world.run(TIMEOUT_S / 2)
    link.cut = False
    world.run(5)
    assert 20 + TIMEOUT_S < retried[0] < 22 and "object-1" in world.bucket


def test_a_learner_can_be_frozen_killed_and_restarted_from_its_save(world):
    first, second = Learner(tiny_model()), Learner(tiny_model())
    process = world.start("a", first)
    world.start("sync", SynchronizerProgram())
    world.run(5.5)
    process.freeze(10)
    world.run(9)
    assert first.steps == 5
    assert world.run_until(lambda: first.steps == 15, 15)
    world.restart("a", second)
    world.run(3.5)
    assert (first.steps, second.steps) == (15, 13) and world.commits()


def test_an_error_in_a_process_reaches_whoever_runs_the_world(world):
    world.start("raising", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        world.run(1)
    world.start("logging", lambda *_: logging.getLogger("farflung.learner").error("surprise"))
    with pytest.raises(UnexpectedError, match="surprise"):
        world.run(1)
