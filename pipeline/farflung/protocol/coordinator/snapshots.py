"""When a fragment is stored whole out of turn."""

from collections.abc import Iterator

from farflung.protocol.coordinator.events import Action, Repair, Snapshot
from farflung.protocol.coordinator.membership import Membership
from farflung.schema.control import ControlState
from farflung.schema.records import Commit


class ExtraSnapshots:
    """Each request is met once, since it may come from a learner that can read nothing at all."""

    def __init__(self) -> None:
        self._stuck: dict[str, tuple[int, int]] = {}
        self._joining: dict[str, tuple[int, int]] = {}
        self._position = -1

    def decide(self, head: Commit, membership: Membership, control: ControlState) -> Iterator[Action]:
        index, beats = head.fragment, [membership.members[name].heartbeat for name in membership.live]
        stuck = {one.learner: (one.incarnation, at) for one in beats for fragment, at in one.stuck if fragment == index}
        joining = {
            one.learner: (one.incarnation, one.snapshots_wanted[index])
            for one in beats
            if index in one.snapshots_wanted
        }
        if fresh := _new(stuck, self._stuck):
            yield Repair(index, f"{fresh[0]} cannot read version {head.version}")
        elif fresh := _new(joining, self._joining):
            yield Snapshot(index, f"{fresh[0]} is joining")
        elif control.position != self._position and _is_pinned_on_an_older_snapshot(head, control):
            yield Snapshot(index, "a checkpoint would else keep all the rounds since the last one")
        self._stuck, self._joining, self._position = stuck, joining, control.position


def _new(requests: dict[str, tuple[int, int]], met: dict[str, tuple[int, int]]) -> list[str]:
    return sorted(name for name in requests if met.get(name) != requests[name])


def _is_pinned_on_an_older_snapshot(head: Commit, control: ControlState) -> bool:
    """At the end nothing is cleaned up any more, so there it would save nothing."""
    pins = () if control.end else control.checkpoints.values()
    return any(pin.snapshots[head.fragment] < pin.versions[head.fragment] == head.version for pin in pins)
