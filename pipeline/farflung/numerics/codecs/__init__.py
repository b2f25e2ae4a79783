"""The codecs, by name.

To add one, write a subclass of `Codec` in a new file here, and give it a line in `farflung.schema.choices`.
"""

from importlib import import_module

from farflung.numerics.codecs.interface import CHUNK, TINY, Codec, Planes, block_squares
from farflung.schema.choices import CODEC_CHOICES

__all__ = ["CHUNK", "CODECS", "TINY", "Codec", "Planes", "block_squares"]

CODECS: dict[str, Codec] = {
    name: getattr(import_module(f"{__name__}.{choice.module}"), choice.class_name)(*choice.arguments)
    for name, choice in CODEC_CHOICES.items()
}
