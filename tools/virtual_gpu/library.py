"""Loads the compiled library. `library.NAME` is its function `vgpu_NAME`, from `native/library.cpp`."""

import ctypes
import warnings

from virtual_gpu import build

_RESULTS = {"stream": ctypes.c_int64, "allocated": ctypes.c_int64, "peak": ctypes.c_int64, "drain": ctypes.c_char_p}
_RESULTS |= dict.fromkeys(["reset_peak", "synchronize"])
_native: ctypes.PyDLL | None = None


def load(dry: bool) -> None:
    global _native
    path = build.built()
    ctypes.CDLL(str(build.torch_folder() / "lib" / "libtorch_cpu.so"))  # the cached library holds no path to it
    _native = ctypes.PyDLL(str(path))  # loading registers the CUDA hooks
    for name, result in _RESULTS.items():
        getattr(_native, f"vgpu_{name}").restype = result
    _native.vgpu_set_dry(dry)
    import torch  # noqa: F401  (it defines the operators)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each kernel that is overridden
        _native.vgpu_install()


def loaded() -> bool:
    return _native is not None


def __getattr__(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    if _native is None:
        raise RuntimeError("This process has no virtual GPU. See tools/virtual_gpu/README.md for the ways to get one.")
    return getattr(_native, f"vgpu_{name}")
