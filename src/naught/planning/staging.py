"""The bytes of the buffers through which offloaded tensors pass."""

from __future__ import annotations

from naught.layout import Layout
from naught.memory.staging import CPU, PINNED_SLOTS, SLOTS, slot_size
from naught.memory.store import tile_size
from naught.planning.setting import Setting


def staging_bytes(setting: Setting, rank: int) -> tuple[int, int]:
    """For one pipeline rank: those on the device, and those on a GPU's host."""
    policy, flats, tile = setting.policy, setting.arrangement.flats[rank], tile_size(setting.policy.device)
    kept_in, checkpoint = setting.tier(setting.config.offload_activations), int(setting.checkpoints.max())
    on_disk = "disk" in (policy.weights_tier, policy.optimizer_tier)
    if not setting.machine.gpu:
        # A disk that keeps up leaves about half of the buffers untouched, and those take no memory.
        return SLOTS["cpu"] * (on_disk * 4 * tile // 2 + (kept_in == "disk") * min(4 * tile, checkpoint)), 0

    def windows(numel: int, itemsize: int) -> set[int]:
        return {each * itemsize for each in (min(numel, tile), numel % tile) if each}

    weights, trained, gradients = set[int](), set[int](), set[int]()
    checkpoints = windows(-(-checkpoint // 4), 4)
    for flat in flats:
        width = Layout(flat.sizes, setting.policy_of(flat).ranks).width
        weights |= (own := windows(width, flat.dtype.itemsize))
        if flat.trainable:
            trained |= own
            gradients |= windows(width, policy.gradient_dtype(flat.dtype).itemsize)
    # A gather copies the weights straight to their place, so only an update on the GPU opens windows on them.
    stores = [gradients if policy.optimizer_tier != "device" else trained if policy.weights_tier != "device" else set()]
    stores += [checkpoints] * (kept_in != "device")
    device = SLOTS["cuda"] * sum(1 << (max(each) - 1).bit_length() for each in stores if each)

    def pinned(sizes: set[int], tier: str) -> set[int]:
        """Pinned memory needs no staging on the host, but the disk does."""
        return {slot_size(nbytes, policy.device) for nbytes in sizes if tier == "disk"}

    slots = sum(pinned(weights, policy.weights_tier) | pinned(gradients, policy.optimizer_tier))
    slots += sum(pinned(checkpoints, kept_in))
    update = (on_disk and policy.update_device == CPU) * SLOTS["cpu"] * 4 * tile_size(CPU)
    return device, PINNED_SLOTS * slots + update
