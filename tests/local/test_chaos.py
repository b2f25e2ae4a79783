from dataclasses import dataclass

from farflung_services.local.chaos import DOWN_S, REVIVALS, Chaos


@dataclass(eq=False)
class Process:
    name: str
    running: bool = True

    def start(self) -> None:
        self.running = True

    def kill(self) -> None:
        self.running = False


def test_every_fault_fires_in_order_and_is_undone_and_a_given_bus_is_spared():
    processes = [Process(name) for name in ("first", "last", "sync-1", "sync-2")]
    chaos = Chaos(processes[:2], processes[2:], bus=None)
    for tick in range(101):
        list(chaos.advance(tick / 100, now=tick))
    assert chaos.killed == ["last", "sync-1", "first", "sync-1", "sync-2"]
    assert all(process.running for process in processes)


def test_a_process_that_fails_among_the_faults_is_tried_again_but_not_for_ever():
    learner, synchronizer = Process("learner"), Process("sync")
    chaos = Chaos([learner], [synchronizer], Process("bus"))
    assert not chaos.revive(synchronizer, now=0)  # before any fault, a failure is not the chaos's doing
    list(chaos.advance(0.1, now=0))
    assert [chaos.revive(synchronizer, now=1) for _ in range(REVIVALS + 1)] == [True] * REVIVALS + [False]
    assert list(chaos.advance(0.1, now=1 + DOWN_S)) == ["restarted learner", "restarted sync"]
