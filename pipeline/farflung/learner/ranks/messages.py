"""All that travels between the ranks of a learner: the protocol's actions and events, in a few envelopes."""

import dataclasses
import itertools
import sys
import weakref
from collections import deque
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgpack

from farflung.protocol.learner import actions, events
from farflung.schema import data, errors, layout, records, settings, tensors
from farflung.schema.errors import FarflungError
from farflung.schema.wire import Frozen
from farflung.transport.store.interface import MissingError

LEADER = 0


class RankGoneError(FarflungError):
    """Unlike most of Farflung's errors, it is nothing to try again."""


def rank_gone(rank: int) -> RankGoneError:
    return RankGoneError(f"rank {rank} of this learner has stopped, so the others stop too; its own log says why")


class Handle:
    """Stands for something of which every rank holds its own share, in `local`. Only the leader makes handles."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.local: Any = None


# From the leader.


@dataclass(frozen=True)
class Order:
    job: int
    action: actions.RankAction


@dataclass(frozen=True)
class Orders:
    """All that follows from one event."""

    orders: tuple[Order, ...]
    dropped: tuple[int, ...]
    """The handles that the protocol has let go of since the last orders."""


@dataclass(frozen=True)
class Outlook:
    """What every rank's `Run` shows after a step."""

    meet: bool
    """Whether the protocol wants the model."""
    stop_reason: str | None
    tokens: int
    steps: float
    total_tokens: int | None
    progress: float | None
    data_progress: float | None
    epoch: float
    sync_every: int
    signal_age_s: float | None


@dataclass(frozen=True)
class Answer:
    """Ends something that only the leader does."""

    value: object


@dataclass(frozen=True)
class Failure:
    error: Exception
    signal_age_s: float | None = None


@dataclass(frozen=True)
class Gathered:
    """Every rank has come to leave."""

    signal_age_s: float | None


# To the leader.

Occasion = Literal["step", "meeting", "leaving", "still here"]


@dataclass(frozen=True)
class Vote:
    occasion: Occasion
    tokens: int = 0
    loss: float | None = None
    change: str = ""
    """How this rank's model has changed since `join`, if it has."""
    signal_age_s: float | None = None
    """How long ago SIGTERM came, if it has."""


@dataclass(frozen=True)
class Report:
    """The leader tells the protocol of a job's outcome once it has so many reports of it."""

    job: int
    event: events.Event | None
    reports: int


@dataclass(frozen=True)
class StateShare:
    """One rank's part of a save."""

    job: int
    rank: int
    action: actions.SaveState
    state: bytes
    extra_state: dict[str, bytes]
    error: Exception | None = None


# Between a fragment's I/O rank and the others.


@dataclass(frozen=True)
class PayloadShare:
    job: int
    action: actions.Upload
    """Without its payload's handle."""
    rank: int
    data: bytes


@dataclass(frozen=True)
class UpdateShare:
    job: int
    into: Handle
    data: bytes


@dataclass(frozen=True)
class VersionShare:
    """A stretch of a rank's share of a whole version."""

    job: int
    fragment: int
    into: Handle
    start: int
    data: bytes


Share = PayloadShare | UpdateShare | VersionShare | StateShare
Message = Order | Orders | Outlook | Answer | Failure | Gathered | Vote | Report | Share

_HANDLE, _ERROR, _RECORD, _DATACLASS = range(4)


@cache
def _known_types() -> dict[str, Any]:
    """Nothing else is ever built from a message."""
    modules = (actions, events, data, errors, layout, records, settings, tensors, sys.modules[__name__])
    found = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {kind.__module__ + kind.__name__: kind for kind in (*found, MissingError)}


def portable(error: BaseException, prefix: str = "") -> Exception:
    """An error that another rank can raise: of the same class where it is one of ours, with the message alone."""
    if isinstance(error, FarflungError):
        kind = type(error)
        return _error(kind if kind.__module__ + kind.__name__ in _known_types() else FarflungError, f"{prefix}{error}")
    return RuntimeError(f"{prefix}{error!r}")


def _error(kind: type[Exception], message: str) -> Exception:
    return kind.__new__(kind, message)


class Codec:
    """A follower keeps its share of a handle for as long as the leader keeps the handle."""

    def __init__(self, leads: bool) -> None:
        self._handles: MutableMapping[int, Handle] = weakref.WeakValueDictionary() if leads else {}
        self._keys = itertools.count()
        self._dropped: deque[int] = deque()

    def new_handle(self) -> Handle:
        return Handle(next(self._keys))

    def take_dropped(self) -> tuple[int, ...]:
        return tuple(self._dropped.popleft() for _ in range(len(self._dropped)))

    def forget(self, keys: tuple[int, ...]) -> None:
        for key in keys:
            self._handles.pop(key, None)

    def pack(self, value: object) -> bytes:
        return bytes(msgpack.packb(value, default=self._lower))

    def unpack(self, packed: bytes | memoryview) -> Any:
        """Lists come back as tuples."""
        return msgpack.unpackb(packed, ext_hook=self._raise, strict_map_key=False, use_list=False)

    def _lower(self, value: Any) -> msgpack.ExtType:
        if isinstance(value, Handle):
            if value.key not in self._handles:
                self._handles[value.key] = value
                weakref.finalize(value, self._dropped.append, value.key).atexit = False
            return msgpack.ExtType(_HANDLE, self.pack(value.key))
        content: object
        if isinstance(value, Exception):
            value = value if type(value) is RuntimeError else portable(value)
            code, content = _ERROR, str(value)
        elif isinstance(value, Frozen):
            code, content = _RECORD, value.model_dump()
        else:
            code, content = _DATACLASS, [getattr(value, field.name) for field in dataclasses.fields(value)]
        return msgpack.ExtType(code, self.pack([type(value).__module__ + type(value).__name__, content]))

    def _raise(self, code: int, packed: bytes) -> Any:
        if code == _HANDLE:
            key = self.unpack(packed)
            return self._handles.setdefault(key, Handle(key))
        name, content = self.unpack(packed)
        if code == _ERROR:
            return _error(_known_types().get(name, RuntimeError), content)
        kind = _known_types()[name]
        return kind.model_validate(content) if code == _RECORD else kind(*content)
