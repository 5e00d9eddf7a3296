"""Importing this adds two simulated accelerators, `sim:0` and `sim:1`, to a CPU build of PyTorch.

They compute with the CPU's kernels, and otherwise behave as CUDA does: tensors of two devices do
not mix, `.numpy()` is refused, backward runs on a thread of the device, and a `non_blocking` copy
to the host lands in reused pinned memory only at the next wait. Waits and copies are counted.

It changes PyTorch for the entire process, so tests reach it through `support.devices`. It needs
g++, and is compiled once for each version of its source and of PyTorch.
"""

import ctypes
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch


def _build():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = source.parent / "__pycache__" / f"{source.stem}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.rename(library)
    return library


_library = ctypes.CDLL(str(_build()))
_library.sim_count.restype = ctypes.c_int64
_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=_library.sim_current,
    set_device=lambda index: _library.sim_set(getattr(index, "index", index)),
    synchronize=lambda *_: _library.sim_wait(),
    manual_seed_all=lambda _: None,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()
torch.__future__.set_swap_module_params_on_conversion(True)  # a move keeps parameters, as to CUDA
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def counts():
    """Return the totals since the start. A wait blocks the host until the device is idle."""
    names = "waits", "to_host", "to_device", "bytes"
    return {name: _library.sim_count(number) for number, name in enumerate(names)}
