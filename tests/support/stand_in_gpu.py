"""A strict stand-in for CUDA and NCCL, so that the GPU paths run without a GPU. `install` changes the whole process.

Its tensors say that they are on a GPU, and compute on the CPU at once. It refuses what a GPU refuses, and also what a
GPU would get wrong without a word:

- an operation or a kernel with tensors in different places, and a collective with one on the host;
- a call from any thread but the script's, which could break the capture of a graph;
- a use of memory that is not ordered after its last use on another stream;
- under `set_sync_debug_mode("error")`, anything that makes the host wait.

It knows nothing of timing, of real kernels or of autograd.
"""

import ctypes
import mmap
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
COPIES = (aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default)
WAITING = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.allclose.default)

state = SimpleNamespace(device=0, strict=False, free_bytes=80 << 30, allocated=0, peak=0, pinned={})
crossed = Counter()
"""The bytes that went "in" and "out"."""
faults = []
"""Also those that a background thread or a fallback has swallowed."""
_streams, _histories = {}, {}


def refuse(message):
    faults.append(message)
    raise RuntimeError(f"the stand-in GPU refuses {message}")


def _on_scripts_thread():
    if threading.current_thread() is not threading.main_thread():
        refuse(f"a call from the thread {threading.current_thread().name}")


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return state.device if index is None else index


class Stream:
    def __init__(self, device=None):
        _on_scripts_thread()
        self.index, self.seen = _index(device), Counter()
        """How much of each stream's work comes before our next."""

    def wait_stream(self, other):
        _on_scripts_thread()
        self.seen |= other.seen

    def record_event(self):
        return SimpleNamespace(query=lambda: True, synchronize=lambda: None)


def current_stream(device=None):
    return _streams.get(_index(device)) or _streams.setdefault(_index(device), Stream(device))


def _host_waits(what):
    if state.strict:
        refuse(f"to let the host wait for {what}")


def _use(tensor, writes):
    stream, history = current_stream(tensor.device), _histories[tensor.inner.untyped_storage()._cdata]
    stream.seen[stream] += 1
    for (other, wrote), when in history.items():
        if (writes or wrote) and stream.seen[other] < when:
            refuse("a use of memory that races with another stream's")
    history[stream, writes] = stream.seen[stream]


def _free(key, size):
    del _histories[key]
    state.allocated -= size


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        form = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **form, device=device)
        tensor.inner, storage = inner, inner.untyped_storage()
        if storage._cdata not in _histories:
            _histories[storage._cdata] = {}
            state.allocated += storage.nbytes()
            state.peak = max(state.peak, state.allocated)
            weakref.finalize(storage, _free, storage._cdata, storage.nbytes())
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.inner})"

    def data_ptr(self):
        return self.inner.data_ptr()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


def _unwrap(value):
    return value.inner if isinstance(value, GpuTensor) else value


def is_pinned(tensor):
    return any(start <= tensor.data_ptr() < start + size for start, size in state.pinned.items())


def _copied(target_on_gpu, source, non_blocking):
    if target_on_gpu != source.is_cuda:
        crossed["in" if target_on_gpu else "out"] += source.nbytes
        if not non_blocking:
            _host_waits("a copy")


def _check_copies(function, args, kwargs):
    if function is aten._to_copy.default:
        _copied(kwargs.get("device", args[0].device).type == "cuda", args[0], kwargs.get("non_blocking"))
        return
    for target, source in zip(tree_leaves(args[0]), tree_leaves(args[1]), strict=True):
        # The host waits for a copy into memory that is not pinned, whatever it has asked for. A small vector is not.
        can_queue = target.is_cuda or is_pinned(target) or target.untyped_storage().nbytes() < 1 << 20
        _copied(target.is_cuda, source, len(args) > 2 and args[2] and can_queue)


def _dispatch(function, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    ours, asked = [one for one in tensors if isinstance(one, GpuTensor)], kwargs.get("device")
    if not ours and not (asked and asked.type == "cuda"):
        return function(*args, **kwargs | ({"pin_memory": False} if kwargs.get("pin_memory") else {}))
    _on_scripts_thread()
    if function in COPIES:
        _check_copies(function, args, kwargs)
    elif len({one.device for one in tensors if one.is_cuda or one.dim()}) > 1:
        refuse(f"{function} with tensors in different places")
    if function in WAITING:
        _host_waits(function)
    given = [*args, *(kwargs.get(argument.name) for argument in function._schema.arguments[len(args) :])]
    for argument, value in () if function.is_view else zip(function._schema.arguments, given, strict=True):
        for tensor in (one for one in tree_leaves(value) if isinstance(one, GpuTensor)):
            _use(tensor, writes=bool(argument.alias_info and argument.alias_info.is_write))
    device = asked or ours[0].device
    on_host = {key: value for key, value in kwargs.items() if key not in ("pin_memory", "non_blocking")}
    on_host |= {"device": torch.device("cpu")} if asked else {}
    result = function(*tree_map(_unwrap, args), **tree_map(_unwrap, on_host))
    known = {id(_unwrap(one)): one for one in tensors}

    def wrap(value):
        if not isinstance(value, torch.Tensor) or id(value) in known or device.type != "cuda":
            return known.get(id(value), value)
        if function in (aten.empty.memory_format, aten.empty_like.default) and value.is_contiguous():
            value.view(-1).view(torch.uint8).fill_(0xFF)  # a GPU's new memory is no more zero than this
        if not function.is_view and state.allocated + value.nbytes > state.free_bytes:
            raise torch.OutOfMemoryError("the stand-in GPU is full")
        tensor = GpuTensor(value, torch.device("cuda", _index(device)))
        if not function.is_view:
            _use(tensor, writes=True)
        return tensor

    return tree_map(wrap, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


@contextmanager
def _setting(table, key, value):
    before, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = before


def _in_stream(stream):
    current_stream(stream.index)
    return _setting(_streams, stream.index, stream)


def _synchronize(device=None):
    _host_waits("the whole device")
    for history in list(_histories.values()):
        history.clear()


def _register(start, size, flags):
    _on_scripts_thread()
    if start % mmap.PAGESIZE or any(at < start + size and start < at + length for at, length in state.pinned.items()):
        refuse("to pin pages that hold other things, or that are pinned already")
    state.pinned[start] = size
    return 0


def _strict_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    def run(kernel, *args, **kwargs):
        _on_scripts_thread()
        for number, tensor in enumerate(one for one in args if isinstance(one, torch.Tensor)):
            if tensor.device != torch.device("cuda", state.device):
                refuse(f"a kernel on device {state.device} with a tensor on {tensor.device}")
            _use(tensor, writes=number == 0 or kernel.fn.__name__ in ("choose_scales", "quantise"))
        with _disable_current_modes():
            return interpret(kernel, *map(_unwrap, args), **kwargs)

    interpret, InterpretedFunction.run = InterpretedFunction.run, run


def init_process_group():
    """As on a machine with GPUs when no backend is named: the default group refuses tensors on the host."""
    dist.init_process_group("cuda:gloo")
    behind, exchange = dist.new_group(backend="gloo"), dist.all_to_all_single

    def all_to_all_single(incoming, outgoing, sizes_in, sizes_out, group):
        if not (incoming.is_cuda and outgoing.is_cuda):
            refuse("a collective with a tensor on the host")
        _use(outgoing, writes=False)
        _use(incoming, writes=True)
        exchange(incoming.inner, outgoing.inner, sizes_in, sizes_out, behind)

    dist.all_to_all_single = all_to_all_single


def _allow_cuda_devices():
    """A CPU build has no device guard for CUDA, and indexing wants one. That of the meta device does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards, cuda, meta = (ctypes.c_void_p * 32).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE"), 1, 14
    guards[cuda] = guards[meta]


def install():
    _allow_cuda_devices()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    runtime = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=lambda start: state.pinned.pop(start))
    replacements = {
        "_lazy_init": lambda: None,
        "Stream": Stream,
        "current_stream": current_stream,
        "stream": _in_stream,
        "device": lambda device: _setting(vars(state), "device", _index(device)),
        "synchronize": _synchronize,
        "cudart": lambda: runtime,
        "check_error": lambda code: None,
        "device_count": lambda: 2,
        "get_device_capability": lambda device: (9, 0),
        "mem_get_info": lambda device: (state.free_bytes - state.allocated, 80 << 30),
        "memory_allocated": lambda device=None: state.allocated,
        "memory_reserved": lambda device=None: state.allocated,
        "max_memory_allocated": lambda device=None: state.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.allocated),
        "set_sync_debug_mode": lambda mode: setattr(state, "strict", mode == "error"),
    }
    vars(torch.cuda).update(replacements)
    _strict_kernels()
    _Factories().__enter__()
