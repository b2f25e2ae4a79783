"""What a run keeps in its store. The admin chain's records are in `control`."""

from typing import Literal

from farflung.core.layout import Layout, Piece
from farflung.core.settings import Settings
from farflung.core.wire import Amount, Count, Frozen, Name, Token


class Manifest(Frozen):
    """Written once, by `farflung init`."""

    run: Token
    time: float
    settings: Settings


class Stored(Frozen):
    """Names one payload."""

    key: str
    hash: str
    size: Count


class Shaped(Frozen):
    shape: tuple[Count, ...]
    dtype: str


class Part(Frozen):
    stored: Stored
    pieces: tuple[Piece, ...]


class Bundle(Frozen):
    """Tensors kept exactly, in parts of bounded size: a frozen base, or an optimizer's state."""

    tensors: tuple[Shaped, ...] = ()
    parts: tuple[Part, ...] = ()


class Fingerprint(Frozen):
    """Recognises a frozen tensor: by hash in the same precision, and by a sample of its values in another."""

    hash: str
    sample: tuple[float, ...]


class Genesis(Frozen):
    """Commits version 0 of every fragment."""

    run: Token
    token: Token
    time: float
    learner: Name
    layout: Layout
    hashes: tuple[str, ...]
    base: Bundle
    """The layout's frozen tensors, in order."""
    fingerprints: tuple[Fingerprint, ...]
    files: dict[Literal["config.json", "generation_config.json", "adapter_config.json"], str] = {}  # noqa: RUF012

    def commit(self, fragment: int) -> "Commit":
        return Commit(
            run=self.run, token=self.token, time=self.time, fragment=fragment, version=0, hash=self.hashes[fragment]
        )


class Tally(Frozen):
    """Tokens trained by all learners, and how much of each learner's own count that includes."""

    epoch: Count = 0
    """The admin position of the last rollback. Counts of different epochs do not compare."""
    total: Count = 0
    counted: dict[Name, tuple[Count, Count]] = {}  # noqa: RUF012
    """Each learner's incarnation and cumulative tokens."""


class Merged(Frozen):
    learner: Name
    stored: Stored
    steps: Count
    tokens: Count
    weight: Amount
    """The admin weight in force."""
    share: Amount
    norm: Amount
    clip: Amount = 1.0
    """Below 1 when the contribution was scaled down for its size."""


class Rejected(Frozen):
    learner: Name
    key: str
    reason: str


class Recipe(Frozen):
    """All that a replay needs beyond the payloads, since norms differ in their last bits between machines."""

    outer_lr: float
    outer_momentum: float
    coefficients: bytes
    """float32, one for each contribution and piece."""
    gains: bytes
    """float32, one for each piece; multiplies the sum."""


class Commit(Frozen):
    """One version of one fragment. Created once, and never changed or deleted."""

    run: Token
    token: Token
    """Unique to the attempt, so that a writer can recognise its own record."""
    time: float
    fragment: Count
    version: Count
    hash: str
    parent: str = ""
    """The token of the version before."""
    outer_hash: str = ""
    """Of the momentum and residual."""
    update: Stored | None = None
    """None at version 0 and in a rollback, which are read from their snapshots."""
    recipe: Recipe | None = None
    merged: tuple[Merged, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    absent: tuple[Name, ...] = ()
    """Live learners that had not answered."""
    late: tuple[Name, ...] = ()
    """Learners whose contribution to an earlier version came in during this one."""
    reason: str = ""
    control: Count = 0
    """The position in the admin chain, which holds the settings in force."""
    epoch: Count = 0
    final: Count = 0
    """In a last round, the admin position of the end that asked for it."""
    rollback: str | None = None
    slot: Count = 0
    """In lockstep, the interval of the run that this version ends."""
    interval_steps: Amount = 0.0
    """Steps of the pace-setting learner since the version before; 0 when unknown."""
    round_s: Amount = 0.0
    sizes: tuple[tuple[Amount, Count], ...] = ()
    """The typical norm and steps of a contribution in recent rounds."""
    tally: Tally = Tally()


class Claim(Frozen):
    """One process's hold on a learner's name. The highest number is the newest."""

    token: Token
    time: float


class OptimizerSave(Frozen):
    signature: str
    """State moves only between optimizers with equal signatures."""
    slots: tuple[tuple[Count, str, str], ...]
    """For each tensor of the bundle: optimizer, parameter name and state key."""
    extras: bytes
    """State that is not a tensor."""
    master_keys: tuple[str, ...]
    bundle: Bundle


class Save(Frozen):
    """What a learner needs, beyond the weights, to carry on after a restart."""

    steps: Count
    tokens: Count
    data_seed: Count
    states: tuple[bytes, ...]
    """The script's `state` objects and the optimizers' hyperparameters, for each rank."""
