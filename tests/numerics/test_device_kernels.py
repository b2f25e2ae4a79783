"""The Triton kernels, in Triton's interpreter or on a GPU. As a module, it compiles them for real cards."""

import os
import re
import subprocess
import sys

import pytest
import torch

from farflung.numerics import deltas
from farflung.numerics.codecs import CHUNK, CODECS
from farflung.numerics.values import FragmentShape
from farflung.schema.layout import BLOCK, plan_layout
from farflung.schema.tensors import TensorSpec
from numerics.test_kernels import wild_values

NAMES = ["dz2.2", "dz0.9", "int8", "int4"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflows in the interpreter


def shape_of(numel):
    return FragmentShape(plan_layout([TensorSpec(name="w", shape=(numel,), dtype="float32", role="trainable")], 1), 0)


def bits(tensor):
    return tensor.cpu().view(torch.int32)


@pytest.mark.parametrize("blocks", [1, 3, CHUNK // BLOCK + 7])
@pytest.mark.parametrize("name", NAMES)
def test_a_device_encodes_and_decodes_to_the_bits_of_the_cpu(device_kernels, name, blocks):
    codec, values, base = CODECS[name], wild_values(blocks, 1), wild_values(blocks, 2)
    values[-BLOCK:] = torch.arange(BLOCK) / 2 - 16  # ties
    error, numel = values.to(DEVICE, copy=True), len(values)
    coded = torch.full((sum(codec.sizes(numel)) + 64,), 0xA5, dtype=torch.uint8, device=DEVICE)
    device_kernels.encode(error, codec, coded)
    payload = deltas.encode(values, name)
    assert deltas.pack(coded.cpu(), name, numel, {}) == payload and (coded[-64:] == 0xA5).all()
    assert torch.equal(bits(error), bits(values))

    here, there = shape_of(numel).within(base.clone()), base.to(DEVICE)
    deltas.apply(payload, shape_of(numel), here)
    deltas.unpack(payload, shape_of(numel), unpacked := torch.empty_like(coded, device="cpu"))
    device_kernels.add(unpacked.to(DEVICE), codec, there)
    assert torch.equal(bits(there), bits(here.parameters))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", NAMES)
def test_what_is_not_finite_on_a_device_is_not_finite_when_it_arrives(device_kernels, name, bad):
    values, arrived = torch.ones(2 * BLOCK, device=DEVICE), shape_of(2 * BLOCK).empty()
    values[70], coded = bad, torch.empty(sum(CODECS[name].sizes(2 * BLOCK)), dtype=torch.uint8, device=DEVICE)
    device_kernels.encode(values, CODECS[name], coded)
    deltas.apply(deltas.pack(coded.cpu(), name, 2 * BLOCK, {}), shape_of(2 * BLOCK), arrived)
    assert arrived.parameters[:BLOCK].isfinite().all() and not arrived.parameters[BLOCK:].isfinite().any()


@pytest.mark.slow
def test_every_kernel_compiles_for_a100_and_h100_without_fused_or_approximate_arithmetic(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, __file__], env=environment | {"WITH_TRITON": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sm_80") == done.stdout.count("sm_90") == 11


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget

    from farflung.numerics import device_kernels as kernels

    def launch(program, *arguments, lanes=None, **constants):
        launches[program, tuple(constants.items())] = arguments

    launches, kernels._launch = {}, launch
    values, coded = torch.zeros(BLOCK), torch.zeros(BLOCK, dtype=torch.uint8)
    for name in ("dz2.2", "dz0.9", "int8"):
        kernels.encode(values, CODECS[name], coded)
    kernels.add(coded, CODECS["dz2.2"], values)
    kernels.add(coded, CODECS["int8"], values, -1)
    kernels.pseudo_gradient(values, values, coded)
    kernels.round_drift(values, values, coded)
    kernels.carry_target(values, values, 0.5)
    for (program, constants), arguments in launches.items():
        constants = dict(constants, TILE=kernels.TILE)
        kinds = ["fp32" if type(a) is float else "*fp32" if a is values else "*u8" for a in arguments]
        signature = dict(zip(program.arg_names, [*kinds, "i32", *["constexpr"] * len(constants)], strict=True))
        for capability in (80, 90):
            source = triton.compiler.ASTSource(program, signature, constants)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), kernels.OPTIONS)
            assert compiled.asm["cubin"]
            assert not re.findall(r"\b(?:fma|mad|div\.full|\w+\.approx)\S*\.f32", compiled.asm["ptx"]), program
            print(program.__name__, constants, f"sm_{capability}")


if __name__ == "__main__":
    compile_all()
