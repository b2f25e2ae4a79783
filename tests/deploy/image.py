"""Follows the Dockerfile without a container engine, with a folder in place of the root: image.py FOLDER [ARG=VALUE]...

It runs the build stage's steps and every COPY. It cannot show that the base image exists, or make the image's user.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def instructions() -> list[tuple[str, str]]:
    lines = (ROOT / "infra/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [(verb, rest) for verb, _, rest in (line.partition(" ") for line in lines) if verb.isupper()]


def copies() -> list[tuple[list[str], str]]:
    """Each COPY from the checkout, as its sources and its target."""
    words = [rest.split() for verb, rest in instructions() if verb == "COPY" and not rest.startswith("--from")]
    return [(sources, target) for *sources, target in words]


def build(folder: Path, arguments: dict[str, str]) -> None:
    # Nothing of this machine's Python may help, but the package managers keep their settings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    environment["PYTHONNOUSERSITE"] = "1"
    stages = 0
    for verb, rest in instructions():
        rooted = re.sub(r'(?<=[ "])/(?=source|opt/|app/)', f"{folder}/", f" {rest}")
        stages += verb == "FROM"
        if verb == "ARG":
            name, _, default = rest.partition("=")
            environment[name] = arguments.get(name, default)
        elif verb == "COPY" and not rest.startswith("--from"):
            *sources, target = rest.split()
            _copy(sources, folder / target.lstrip("/"))
        elif verb == "RUN" and stages == 1:
            print("RUN", rest, flush=True)
            subprocess.run(["sh", "-c", rooted], env=environment, cwd=folder, check=True)
    shutil.rmtree(folder / "source")


def _copy(sources: list[str], target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for source in (ROOT / name for name in sources):
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, target)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), dict(argument.split("=", 1) for argument in sys.argv[2:]))
