"""Compiles the optional kernels into the wheel. Without a working C compiler the wheel is pure Python."""

import hashlib
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = ("-O3", "-std=c11", "-ffp-contract=off", "-fopenmp-simd", "-shared", "-fPIC")


class Kernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "pipeline", "farflung", "numerics", "kernels.c")
        library = source.with_name(f"kernels-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so")
        staged = library.with_suffix(f".{os.getpid()}.so")  # a running process may have the old file mapped
        try:
            subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *FLAGS, "-o", staged, source], check=True)
            staged.replace(library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Farflung's kernels are not compiled, so PyTorch does their work: {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"farflung/numerics/{library.name}"
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
