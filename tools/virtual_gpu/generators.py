"""The GPUs' default random generators. Each is a seed and an offset, as CUDA's Philox generator is."""

import ctypes

import torch

from virtual_gpu.records import MAX_GPUS


class Generator:
    def __init__(self, index: int) -> None:
        self.device, self._seed, self._offset = torch.device("cuda", index), 67280421310721, 0

    def manual_seed(self, seed: int) -> "Generator":
        self._seed, self._offset = seed % 2**64, 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset

    def get_state(self) -> torch.Tensor:
        raw = self._seed.to_bytes(8, "little") + self._offset.to_bytes(8, "little")
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        with torch._C._DisableTorchDispatch():
            if not (state.is_cpu and state.dtype is torch.uint8 and state.numel() == 16):
                raise RuntimeError("RNG state is wrong size")
            raw = bytes(state.tolist())
        self._seed, self._offset = int.from_bytes(raw[:8], "little"), int.from_bytes(raw[8:], "little")


GENERATORS = tuple(Generator(index) for index in range(MAX_GPUS))
_cpu_states: list[torch.Tensor] = []


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_bool)
def around_random_kernel(gpu: int, begins: bool) -> None:
    """A random kernel draws from the CPU's generator, which is seeded from the GPU's for that long."""
    if begins:
        generator = GENERATORS[gpu]
        _cpu_states.append(torch.default_generator.get_state())
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        generator.set_offset(generator.get_offset() + 4)
    else:
        torch.default_generator.set_state(_cpu_states.pop())
