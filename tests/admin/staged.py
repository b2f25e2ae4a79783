"""A run that exists only as records and heartbeats, so that a test can put it in any state at once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farflung.core import keys
from farflung.core.control import Change
from farflung.core.layout import BLOCK, Fragment, Layout, Piece, TensorSpec
from farflung.core.messages import Lease, Progress, RoundView, Totals
from farflung.core.records import Bundle, Commit, Genesis, Merged, Rejected, Stored, Tally
from farflung.core.settings import parse_settings
from farflung.core.wire import pack
from farflung.ledger.channel import LEARNERS, SYNCHRONIZERS, Channel
from farflung.ledger.ledger import Ledger
from farflung.transport.bus import Bus, Cursors, RedisBus
from farflung.transport.store import QUICK
from farflung.transport.urls import open_store
from farflung_services.admin.models import Status
from farflung_services.admin.observer import Observer
from farflung_services.admin.status import build_status


class StillBus(Bus):
    """A bus on which no time passes, so that nothing expires however slow the machine is."""

    url = "still://"

    def __init__(self) -> None:
        self.boards: dict[str, dict[str, tuple[float, bytes]]] = {LEARNERS: {}, SYNCHRONIZERS: {}}
        self.sent: list[bytes] = []

    def age(self, board: str, name: str, age_s: float) -> None:
        self.boards[board][name] = (age_s, self.boards[board][name][1])

    def send(self, stream: str, message: bytes) -> None:
        self.sent.append(message)

    def tail(self, *streams: str) -> Cursors:
        raise NotImplementedError

    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        raise NotImplementedError

    def post(self, board: str, name: str, message: bytes) -> None:
        self.boards[board][name] = (0.1, message)

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        return dict(self.boards[board])

    def unpost(self, board: str, names: Sequence[str]) -> None:
        for name in names:
            del self.boards[board][name]

    def close(self) -> None:
        pass


class StagedRun:
    def __init__(self, store: object, redis: str | None = None, fragments: int = 2, **settings: Any) -> None:
        self.store = str(store)
        self.ledger = Ledger.create(open_store(self.store), parse_settings(settings))
        self.run = self.ledger.manifest.run
        self.bus: Any = RedisBus(redis, self.run, 1.5) if redis else StillBus()
        self.channel = Channel(self.bus)
        layout = Layout(
            tensors=(TensorSpec(name="weight", shape=(fragments * BLOCK,), dtype="float32", role="trainable"),),
            fragments=tuple(
                Fragment(pieces=(Piece(tensor=0, start=index * BLOCK, stop=(index + 1) * BLOCK),))
                for index in range(fragments)
            ),
        )
        genesis = Genesis(
            **self._stamp(),
            learner="first",
            layout=layout,
            hashes=("0" * 32,) * fragments,
            base=Bundle(),
            fingerprints=(),
        )
        self.ledger.write_once(keys.GENESIS, genesis)
        self.ledger.amend(Change(action="start"), "staged")
        self.heads = [genesis.commit(index) for index in range(fragments)]
        self.counted: dict[str, tuple[int, int]] = {}
        self.tokens = 0
        self.lease()

    def _stamp(self) -> dict[str, Any]:
        return {"run": self.run, "token": self.ledger.runtime.token(), "time": self.ledger.runtime.wall()}

    def observer(self) -> Observer:
        return Observer(Ledger.open(self.store, QUICK), self.channel)

    def status(self) -> Status:
        return build_status(self.observer().observe())

    def join(self, *names: str, **progress: Any) -> None:
        for name in names:
            self.ledger.claim(name)
            self.beat(name, **progress)

    def beat(self, name: str, **progress: Any) -> None:
        usual = {"state": "active", "steps": 160, "tokens": 40960, "step_s": 0.1, "tokens_per_s": 2560.0, "loss": 2.5}
        usual["totals"] = Totals(merged_steps=90, overwritten_steps=10, bytes_up=5000, elapsed_s=100, held_s=2)
        self.bus.post(LEARNERS, name, pack(Progress(learner=name, incarnation=1, serial=1, **usual | progress)))

    def lease(self, views: Mapping[int, Mapping[str, Any]] | None = None, **fields: Any) -> None:
        rounds = []
        for head in self.heads:
            usual = {"phase": "training", "reason": f"fragment {head.fragment} is due in 9 steps"}
            view = usual | dict((views or {}).get(head.fragment, {}))
            rounds.append(RoundView(fragment=head.fragment, version=head.version, **view))
        self.channel.renew(Lease(**{"synchronizer": "sync-1", "capacity": 64, "rounds": tuple(rounds)} | fields))

    def next_commit(
        self, fragment: int, merged: Iterable[str], rejected: Mapping[str, str] | None = None, **fields: Any
    ) -> Commit:
        names, head, stored = list(merged), self.heads[fragment], Stored(key="unused", hash="0" * 32, size=500)
        self.tokens += 1000 * len(names)
        self.counted |= {name: (1, self.counted.get(name, (1, 0))[1] + 1000) for name in names}
        share = 1 / len(names)
        self.heads[fragment] = Commit(
            **self._stamp() | {"interval_steps": 24, "round_s": 0.2} | fields,
            fragment=fragment,
            version=head.version + 1,
            parent=head.token,
            hash=f"{head.version + 1:032x}",
            update=stored.model_copy(update={"size": 700}),
            merged=tuple(
                Merged(learner=name, stored=stored, steps=24, tokens=1000, weight=1, share=share, norm=1)
                for name in names
            ),
            rejected=tuple(Rejected(learner=name, key="unused", reason=why) for name, why in (rejected or {}).items()),
            tally=Tally(total=self.tokens, counted=self.counted),
        )
        return self.heads[fragment]

    def commit(self, fragment: int, merged: Iterable[str], **fields: Any) -> None:
        commit = self.next_commit(fragment, merged, **fields)
        self.ledger.write_once(keys.commit(fragment, commit.version), commit)
        self.lease()

    def finish(self) -> None:
        end = self.ledger.amend(Change(action="stop"), "staged").end
        assert end is not None
        for head in self.heads:
            change = Change(action="seal", fragment=head.fragment, since=end.position, tokens=self.tokens)
            self.ledger.amend(change, "staged")
