"""The bus: streams of messages, and boards on which each writer keeps its latest one. It may forget anything."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from farflung.schema.errors import FarflungError

Cursors = dict[str, bytes]
"""Where a reader is in each stream. `Bus.read` moves them."""


class Bus(ABC):
    error: FarflungError | None = None
    """Why its fast path failed the last call, if it has a slow one too."""

    @property
    def slow_path(self) -> str:
        """Why this process has taken the slow one, if it has."""
        return ""

    def serve(self) -> None:  # noqa: B027
        """This process is a synchronizer, and so must be heard on every path."""

    @abstractmethod
    def send(self, stream: str, message: bytes) -> None: ...

    @abstractmethod
    def tail(self, *streams: str) -> Cursors:
        """Cursors that will see what is sent from now on."""

    @abstractmethod
    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        """The next messages with their streams, waiting at most `wait_s` for the first."""

    @abstractmethod
    def post(self, board: str, name: str, message: bytes) -> None: ...

    @abstractmethod
    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        """Each name's message with its age in seconds, by the bus's own clock."""

    @abstractmethod
    def unpost(self, board: str, names: Sequence[str]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
