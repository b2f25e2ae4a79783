"""This installation as a wheel, so that a cloud's machines run the very code that launched them."""

import base64
import hashlib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import farflung
import farflung_services


def wheel_name() -> str:
    return f"farflung-{distribution('farflung').version}-py3-none-any.whl"


def write_wheel(path: Path) -> None:
    """The compiled kernels go with it. A machine that cannot load them does their work in PyTorch."""
    installed = distribution("farflung")
    contents: dict[str, bytes] = {}
    for package in (Path(module.__file__ or "").parent for module in (farflung, farflung_services)):
        sources = (file for file in sorted(package.rglob("*")) if file.is_file() and file.suffix != ".pyc")
        contents |= {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in sources}
    info = f"farflung-{installed.version}.dist-info"
    contents |= {
        f"{info}/{name}": (installed.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")
    }
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: farflung\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
