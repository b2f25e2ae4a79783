"""The demo from an installed copy, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def call(*command: object, **options) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_sources(target: Path) -> Path:
    for name in ("pipeline", "services"):
        shutil.copytree(CHECKOUT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, target)
    return target


def wheel(sources: Path) -> object:
    call(sys.executable, "-m", "build", "--no-isolation", sources)
    return next(sources.glob("dist/*.whl"))


def git_url(sources: Path) -> object:
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m sources"):
        call("git", *words.split(), cwd=sources, env=environment)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_copy_is_whole_and_the_wheels_runs_the_demo(tmp_path, origin):
    sources, site = copy_of_the_sources(tmp_path / "sources"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, origin(sources))
    shutil.rmtree(sources)
    pages = Path("farflung_services", "admin", "dashboard")
    shipped = {path.name for path in (site / pages).rglob("*")}
    assert shipped == {path.name for path in (CHECKOUT / "services" / pages).rglob("*")}

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import farflung as a, farflung_services as b; print(a.__file__); print(b.__file__)"
    assert all(Path(line).is_relative_to(site) for line in call(sys.executable, "-c", where, **options).splitlines())
    assert call(site / "bin" / "farflung", "--version", **options).startswith("farflung ")
    if origin is wheel:
        demo = ["demo", "--learners", 1, "--tokens", 40_000, "--port", 0, "--json"]
        result = json.loads(call(site / "bin" / "farflung", *demo, **options))
        assert result["final_loss"] < result["initial_loss"]
