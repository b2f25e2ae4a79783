"""The implementations that a setting can choose by name.

They are named here and not imported, so that settings can be checked without loading torch.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple


class CodecChoice(NamedTuple):
    module: str
    """A file in `farflung.numerics.codecs`."""
    class_name: str
    arguments: tuple[object, ...]
    wire_bits: float
    """Bits for each Gaussian value after entropy coding, as `farflung plan` assumes. Heavier tails take fewer."""
    loss_percent: float | None = None
    """What it adds to the held-out loss of `int4` in the quality study, if it is measured there."""


# Runs store these names, so a released one must keep its meaning.
CODEC_CHOICES = {
    "int4": CodecChoice("integers", "Compiled", (4,), wire_bits=3.65, loss_percent=0.0),
    "fp32": CodecChoice("floats", "Floats", ("float32",), wire_bits=29.6),
    "bf16": CodecChoice("floats", "Floats", ("bfloat16",), wire_bits=12.4),
    "int8": CodecChoice("integers", "Compiled", (8,), wire_bits=7.8),
    "int2": CodecChoice("integers", "Compiled", (2,), wire_bits=1.65),
    "dz2.2": CodecChoice("dead_zone", "DeadZone", (4, 0.8, 0.5, 1.0), wire_bits=2.2, loss_percent=0.3),
    "dz0.9": CodecChoice("dead_zone", "DeadZone", (2, 2.0, 0.55, 0.4), wire_bits=0.95, loss_percent=2.6),
}


def outer_dtype(download_codec: str) -> Literal["float32", "bfloat16"]:
    """Of a new run's outer state. Beside the noise of a codec of four bits or fewer, bfloat16's rounding is nothing."""
    return "bfloat16" if CODEC_CHOICES[download_codec].wire_bits <= 4 else "float32"


class OuterOptimizerChoice(NamedTuple):
    module: str
    """A file in `farflung.numerics.outer_optimizers`."""
    class_name: str
    state_vectors: int
    """How many vectors of the model's size it keeps. It stands here since `farflung plan` needs it too."""


# Runs store these names too.
OUTER_OPTIMIZER_CHOICES = {
    "nesterov": OuterOptimizerChoice("nesterov", "Nesterov", state_vectors=1),
}

if TYPE_CHECKING:
    OuterOptimizerName = str
    CodecName = str  # a type checker cannot follow a Literal that is built from a table
else:
    OuterOptimizerName = Literal[*OUTER_OPTIMIZER_CHOICES]
    CodecName = Literal[*CODEC_CHOICES]
