"""Simulates the ZeRO paper's Figure 2: TFLOPS per GPU on its 400 V100s, with tensor parallelism alone and with ZeRO.

    python benchmarks/plan_paper.py

Nothing is measured. Each run gets the largest batch that fits, up to 64 sequences for each data rank.
"""

import naught
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.search import Space, estimate, fits
from naught.planning.transformer import transformer_of
from naught.sizes import in_parameters

MODELS = (48, 1600), (72, 3072), (88, 6144), (100, 8192), (125, 8192)  # layers and width
PAPER = {"precision": "fp16", "grad_precision": "fp16", "recompute": True}
SEQUENCE = 1024


def best(workload, stage, degrees):
    """The TFLOPS and the tensor degree of the fastest run that fits."""
    found = []
    for tensor in degrees:
        devices = 400 // max(16, tensor) * max(16, tensor)
        fields = {**PAPER, "stage": stage, "tensor_parallel": tensor, "partition_activations": stage > 0 and tensor > 1}
        for rows in 64, 32, 16, 8, 4, 2, 1:
            space = Space(workload, machine_of("v100", True, devices), {}, rows * devices // tensor, rows)
            if fits(setting := space.setting(fields)):
                operations = 8 * workload.size * SEQUENCE * space.batch_size  # four passes, with recomputation
                found.append((operations / estimate(setting).seconds / devices / 1e12, tensor))
                break
    return "{:.0f} ({})".format(*max(found)) if found else "does not fit"


if __name__ == "__main__":
    print("parameters | tensor parallelism alone | with stage 2    (simulated TFLOPS, and the tensor degree)")
    for layers, width in MODELS:
        model = transformer_of(layers=layers, width=width)
        workload = language_workload(model, SEQUENCE, "adam", naught.Config(precision="fp16"), gpu=True)
        workload.paper_accounting = True
        alone, zero = best(workload, 0, [2**power for power in range(8)]), best(workload, 2, [1, 2, 4, 8, 16])
        print(f"{in_parameters(workload.size)} | {alone} | {zero}", flush=True)
