"""Follows the Dockerfiles without a container engine, with a folder for the root: image.py FOLDER [ARG=VALUE]...

It runs the build stage, sets the final stage's owners, and then follows the example that starts FROM the image. It
cannot show that the base image exists. Unless it runs as root, everything belongs to whoever runs it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE, EXAMPLE = ROOT / "infra/Dockerfile", ROOT / "examples/container/Dockerfile"


def instructions(file: Path = DOCKERFILE) -> list[tuple[str, str]]:
    lines = file.read_text().replace("\\\n", " ").splitlines()
    return [(verb, rest) for verb, _, rest in (line.partition(" ") for line in lines) if verb.isupper()]


def stages() -> dict[str, list[tuple[str, str]]]:
    """By their names. The last has none."""
    found, stage = {}, []
    for verb, rest in instructions():
        stage = found.setdefault(rest.partition(" AS ")[2], []) if verb == "FROM" else stage
        stage.append((verb, rest))
    return found


def final(verb: str) -> str:
    return [rest for found, rest in stages()[""] if found == verb][-1]


def copies() -> list[tuple[list[str], str]]:
    """Each COPY from the checkout, as its sources and its target."""
    words = [rest.split() for verb, rest in instructions() if verb == "COPY" and not rest.startswith("--from")]
    return [(sources, target) for *sources, target in words]


def rooted(folder: Path, text: str) -> str:
    return re.sub(r'(?<![^ "=])/(?=source|opt/|app\b|var/lib/farflung)', f"{folder}/", text)


def variables(folder: Path, device: str = "cpu") -> dict[str, str]:
    found = {"PATH": os.defpath}
    for verb, rest in stages()[device] + stages()[""]:
        for name, value in (word.split("=", 1) for word in rest.split()) if verb == "ENV" else ():
            found[name] = Template(rooted(folder, value)).substitute(found)
    return found


def contained(folder: Path, command: list[str], read_only: bool = False, entrypoint: bool = True) -> list[str]:
    """A command line for root. It runs `command` as process 1, as the image's user, in its working directory."""
    script, user = "set -e; ", final("USER")
    # The user must be able to reach the folder, so a closed one above it is covered, in this namespace alone.
    if closed := next((above for above in reversed(folder.parents) if not above.stat().st_mode & 1), None):
        script += f'mount --bind "$0" /mnt; mount -t tmpfs cover "{closed}"; mkdir -p "$0"; mount --bind /mnt "$0"; '
    script += 'mount --bind "$0" "$0"; mount -o remount,bind,ro "$0"; ' * read_only
    script += f'cd "$0{final("WORKDIR")}"; exec setpriv --reuid={user} --regid={user} --clear-groups "$@"'
    namespaces = [shutil.which("unshare") or "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*namespaces, "sh", "-c", script, str(folder), *json.loads(final("ENTRYPOINT")) * entrypoint, *command]


def can_contain() -> bool:
    trial = "unshare --pid --fork --mount-proc setpriv --reuid=10001 true"
    return os.getuid() == 0 and subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def build(folder: Path, arguments: dict[str, str]) -> None:
    # Nothing of this machine's Python may help, but the package managers keep their settings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    as_user = can_contain()

    def run(command: list[str], **more: str) -> None:
        print("RUN", command[-1], flush=True)
        subprocess.run(command, env=environment | more, cwd=folder, check=True)

    for verb, rest in stages()["build"] + stages()[""]:
        if verb == "ARG":
            name, _, default = rest.partition("=")
            environment[name] = arguments.get(name, default)
        elif verb == "COPY" and not rest.startswith("--from"):
            _copy(ROOT, rest, folder)
        elif verb == "COPY" and as_user and (owner := re.search(r"--chown=(\d+)", rest)):
            for directory, _, _ in os.walk(rooted(folder, rest.split()[-1])):  # files are links into a shared cache
                os.chown(directory, int(owner[1]), -1)
        elif verb == "RUN" and ((verb, rest) in stages()["build"] or (as_user and rest.startswith("install"))):
            run(["sh", "-c", rooted(folder, rest)], PYTHONNOUSERSITE="1")
    shutil.rmtree(folder / "source")
    for verb, rest in instructions(EXAMPLE):
        if verb == "COPY":
            _copy(EXAMPLE.parent, rest, folder)
        elif verb == "RUN":
            shell = ["sh", "-c", rest]
            run(contained(folder, shell) if as_user else shell, **variables(folder), HOME=str(folder / "app"))


def _copy(context: Path, words: str, folder: Path) -> None:
    *sources, name = words.split()
    (target := folder / name.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for source in (context / name for name in sources):
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, target)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), dict(argument.split("=", 1) for argument in sys.argv[2:]))
