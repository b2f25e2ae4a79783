"""The CUDA tests, then goodput and memory for a GPT of 1B in bf16, then loss against data-parallel training.

It needs no server and no download. A part that fails or runs out of time is reported, and the others still run.
"""

import argparse
import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

SHARES = {"tests": 3, "speed": 7, "loss": 8}
"""Of the time. What one part does not use goes to those after it."""
NEEDED = ("torch", "numpy", "apscheduler", "boto3", "fakeredis", "lupa", "msgpack", "pydantic", "redis", "typer")
NEEDED += ("xxhash", "zstandard")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=510, help="for everything (default: 510)")
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--tiny", action="store_true", help="tiny models, to check the benchmark itself")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", type=Path, help="also write the figures here, after each part")
    return parser.parse_args()


def _cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def main() -> None:
    began, options = time.monotonic(), _options()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; install them, or bring them with `make gpu-packages`")
    import torch

    from benchmarks.gpu.parts import Parts
    from benchmarks.harness import print_table
    from farflung.numerics import kernels

    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f'PyTorch {torch.__version__} sees no GPU; to try this without one, pass ARGS="--tiny --device cpu"')
    card = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    machine = f"{card}, PyTorch {torch.__version__}, {'with' if kernels.library else 'without'} the compiled kernels"
    parts, results = Parts("tiny" if options.tiny else "full", options.device), {"machine": machine}
    for number, name in enumerate(options.parts):
        left_s = began + options.seconds - time.monotonic()
        seconds = left_s * SHARES[name] / sum(SHARES[later] for later in options.parts[number:])
        print(f"{name}: at most {seconds:.0f} s", file=sys.stderr, flush=True)
        try:
            results[name] = getattr(parts, name)(seconds)
        except (RuntimeError, TimeoutError) as error:
            print(error, file=sys.stderr)
            results[name] = {"failed": str(error).splitlines()[0]}
        print_table(f"{name}: {machine}", ("measure", "figure"), [(k, _cell(v)) for k, v in results[name].items()])
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    print(f"\nThis took {time.monotonic() - began:.0f} s.")
    sys.exit(any("failed" in results[name] for name in options.parts))


if __name__ == "__main__":
    main()
