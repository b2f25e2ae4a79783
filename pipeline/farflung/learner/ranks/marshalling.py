"""What may travel between ranks: plain data, records, errors, and handles to what each rank holds."""

import itertools
import weakref
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import msgpack

from farflung.learner.ranks.mailbox import RankGoneError
from farflung.schema import errors
from farflung.schema.errors import FarflungError
from farflung.schema.records import Commit, PayloadRef
from farflung.transport.store.interface import MissingError

_HANDLE = 0
_RECORDS = (Commit, PayloadRef)
_ERRORS: dict[str, Any] = {**vars(errors), "MissingError": MissingError, "RankGoneError": RankGoneError}


def describe(error: BaseException) -> tuple[str, str]:
    return type(error).__name__, str(error) if isinstance(error, FarflungError) else repr(error)


def revive(kind: str, message: str, otherwise: type[Exception] = FarflungError) -> Exception:
    """Another rank's error, as the same class where it is one of ours."""
    found = _ERRORS.get(kind, otherwise)
    error: Exception = found.__new__(found, message)
    return error


class Handle:
    """Stands for something of which every rank holds its own share, in `local`. Only the leader makes handles."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.local: Any = None


class Handles:
    """A follower keeps its share for as long as the leader keeps the handle."""

    def __init__(self, leads: bool, alone: bool) -> None:
        self._known: MutableMapping[int, Handle] = weakref.WeakValueDictionary() if leads else {}
        self._keys, self._alone = itertools.count(), alone
        self._dropped: deque[int] = deque()

    def new(self) -> Handle:
        handle = Handle(next(self._keys))
        if not self._alone:
            self._known[handle.key] = handle
            weakref.finalize(handle, self._dropped.append, handle.key).atexit = False
        return handle

    def take_dropped(self) -> list[int]:
        return [self._dropped.popleft() for _ in range(len(self._dropped))]

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def pack(self, value: Any) -> bytes:
        return bytes(msgpack.packb(value, default=_lower))

    def unpack(self, data: memoryview) -> Any:
        return msgpack.unpackb(data, ext_hook=self._raise, strict_map_key=False)

    def _raise(self, kind: int, data: bytes) -> Any:
        content = msgpack.unpackb(data, strict_map_key=False)
        if kind == _HANDLE:
            return self._known.setdefault(content, Handle(content))
        return _RECORDS[kind - 1].model_validate(content)


def _lower(value: Any) -> Any:
    if isinstance(value, Handle):
        return msgpack.ExtType(_HANDLE, msgpack.packb(value.key))
    return msgpack.ExtType(_RECORDS.index(type(value)) + 1, msgpack.packb(value.model_dump()))
