"""What a run keeps in its store. The admin chain's records are in `control`."""

from typing import Literal, NamedTuple

from farflung.schema.data import DataPlan
from farflung.schema.layout import Layout, Piece
from farflung.schema.settings import Settings
from farflung.schema.spans import Spans
from farflung.schema.wire import Amount, Count, Frozen, Name, Nonce


class Manifest(Frozen):
    """Written once, by `farflung init`."""

    TAG = "Manifest"
    run: Nonce
    time: float
    settings: Settings
    format: Count = 1
    """The format in which the run was created."""
    chosen: tuple[str, ...] = ()
    """The settings that were not left at the defaults of that day."""
    outer_dtype: Literal["float32", "bfloat16"] = "float32"
    """In which the outer optimizer's vectors and the residual are kept from one round to the next."""


class Tally(NamedTuple):
    """An amount of work. Each fragment stands for its share of a token or a step, so these need not be whole."""

    tokens: Amount = 0.0
    steps: Amount = 0.0
    examples: Amount = 0.0


class Work(Frozen):
    """All that the commits of one fragment hold, up to one of them."""

    tokens: Count = 0
    steps: Count = 0
    examples: Spans = ()
    learners: dict[Name, tuple[Count, Count, Count]] = {}  # noqa: RUF012
    """Each recent learner's incarnation, with that process's merged tokens and steps. A rollback lowers none."""


class PayloadRef(Frozen):
    """Names one payload."""

    key: str
    hash: str
    size: Count


class Shaped(Frozen):
    shape: tuple[Count, ...]
    dtype: str


class Part(Frozen):
    ref: PayloadRef
    pieces: tuple[Piece, ...]


class Bundle(Frozen):
    """Tensors kept exactly, in parts of bounded size: a frozen base, or an optimizer's state."""

    tensors: tuple[Shaped, ...] = ()
    parts: tuple[Part, ...] = ()


class Fingerprint(Frozen):
    """Recognises a frozen tensor: by hash in the same precision, and by a sample of its values in another."""

    hash: str
    sample: tuple[float, ...]


class Adapter(Frozen):
    """A PEFT adapter, as its folder holds it."""

    config: str
    tensors: dict[str, str]
    """The run's name for each tensor, by its name in the file. Empty if only the model can compute them."""


class View(NamedTuple):
    """A tensor of a file, as a strided view of one of the run's."""

    source: str
    offset: Count
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]


class Folder(Frozen):
    """How the first learner would have saved its model. Only an export reads it."""

    TAG = "Folder"
    dtypes: dict[str, str] = {}  # noqa: RUF012
    """In which the model held each tensor."""
    views: dict[str, View] = {}  # noqa: RUF012
    """What `save_pretrained` writes, by name. Empty if that is not known."""
    files: dict[str, bytes] = {}  # noqa: RUF012
    """The tokenizer's, by their paths in the folder."""


class Genesis(Frozen):
    """Commits version 0 of every fragment."""

    TAG = "Genesis"
    run: Nonce
    nonce: Nonce
    time: float
    learner: Name
    layout: Layout
    hashes: tuple[str, ...]
    base: Bundle
    """The layout's frozen tensors, in order."""
    fingerprints: tuple[Fingerprint, ...]
    files: dict[Literal["config.json", "generation_config.json", "adapter_config.json"], str] = {}  # noqa: RUF012
    adapters: dict[str, Adapter] = {}  # noqa: RUF012
    """By the subfolder of an export that each goes in."""
    folder: PayloadRef | None = None
    extra_state: dict[str, bytes] = {}  # noqa: RUF012
    """What the modules' `get_extra_state` returned, by its key in the state dict."""
    outer_hashes: tuple[str, ...] = ()
    """Only a fork starts with an outer state, with work, and with the plan that its examples are positions of."""
    work: Work = Work()
    plan: DataPlan | None = None

    def commit(self, fragment: int) -> "Commit":
        return Commit(
            run=self.run,
            nonce=self.nonce,
            time=self.time,
            fragment=fragment,
            version=0,
            hash=self.hashes[fragment],
            outer_hash=self.outer_hashes[fragment] if self.outer_hashes else "",
            work=self.work,
        )


class Merged(Frozen):
    learner: Name
    ref: PayloadRef
    steps: Count
    tokens: Count
    weight: Amount
    """The admin weight in force."""
    share: Amount
    norm: Amount
    clip: Amount = 1.0
    """Below 1 when the contribution was scaled down for its size."""
    credited_tokens: Count | None = None
    """The tokens that its share was worked out from, when those that it claimed were not believed."""
    buffers_dropped: bool = False
    """Whether its floating buffers were left out for their size."""
    age: Count = 0
    """The rounds that it missed before this one."""


class Rejected(Frozen):
    learner: Name
    key: str
    reason: str


class OuterStep(Frozen):
    """All that a replay needs beyond the payloads, since norms differ in their last bits between machines."""

    outer_lr: float
    outer_momentum: float
    coefficients: bytes
    """float32, one for each contribution and piece."""
    gains: bytes
    """float32, one for each piece; multiplies the sum."""


class Commit(Frozen):
    """One version of one fragment. Created once, and never changed or deleted."""

    TAG = "Commit"
    run: Nonce
    nonce: Nonce
    """Unique to the attempt, so that a writer can recognise its own record."""
    time: float
    fragment: Count
    version: Count
    hash: str
    checksum: int | None = None
    """Of the parameters, for ranks that each hold a part. Commits of format 1 have none."""
    parent: str = ""
    """The nonce of the version before. Empty in a rollback that could not read that record."""
    outer_hash: str = ""
    """Of the momentum and residual."""
    update: PayloadRef | None = None
    """None at version 0 and in a rollback, which are read from their snapshots."""
    outer_step: OuterStep | None = None
    merged: tuple[Merged, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    unread: tuple[Rejected, ...] = ()
    """Contributions that the store would not give to the synchronizer. That is no fault of their learners'."""
    absent: tuple[Name, ...] = ()
    """Live learners that had not answered."""
    late: tuple[Name, ...] = ()
    """Learners whose contribution to an earlier version came in during this one."""
    reason: str = ""
    control: Count = 0
    """The position in the admin chain, which holds the settings in force."""
    generation: Count = 0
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
    work: Work = Work()
    weights_norm: Amount = 0.0
    """Of the version before, beside which a contribution's norm is large or small. 0 when unknown."""

    @property
    def learners(self) -> set[str]:
        """Everyone who was known to be there, whatever became of their work."""
        named = (entry.learner for entries in (self.merged, self.rejected, self.unread) for entry in entries)
        return {*named, *self.absent, *self.late}


class Claim(Frozen):
    """One process's hold on a learner's name. The highest number is the newest."""

    TAG = "Claim"
    nonce: Nonce
    time: float
    run: str = ""


class OptimizerSave(Frozen):
    TAG = "OptimizerSave"
    generation: Count = 0
    signature: str
    """State moves only between optimizers with equal signatures."""
    slots: tuple[tuple[Count, str, str], ...]
    """For each tensor of the bundle: optimizer, parameter name and state key."""
    extras: bytes
    """State that is not a tensor."""
    master_keys: tuple[str, ...]
    bundle: Bundle
    narrowed: tuple[Count, ...] = ()
    """The tensors that the bundle holds in bfloat16, and the optimizer in float32."""

    def as_held(self) -> list[Shaped]:
        narrowed = set(self.narrowed)
        tensors = enumerate(self.bundle.tensors)
        return [one.model_copy(update={"dtype": "float32"}) if n in narrowed else one for n, one in tensors]


class Save(Frozen):
    """What a learner needs, beyond the weights, to carry on after a restart."""

    TAG = "Save"
    generation: Count = 0
    steps: Count
    tokens: Count
    data_seed: Count
    states: tuple[bytes, ...]
    """The script's `state` objects and the optimizers' hyperparameters, for each rank."""
    initial: tuple[bytes, ...]
    """The schedulers and the hyperparameters as the script had made them, which tells what a person has changed."""
    extra_state: dict[str, bytes] = {}  # noqa: RUF012
    """As in `Genesis`."""
