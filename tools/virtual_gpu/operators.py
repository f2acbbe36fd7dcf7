"""Operators for which no CPU kernel does what CUDA's does, composed of others."""

import warnings

import torch

_registrations = torch.library.Library("aten", "IMPL")  # they last as long as this object


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = sum(each for each in (input_gates, hidden_gates, input_bias, hidden_bias) if each is not None)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates.detach()


def _histc(values, bins=100, low=0, high=0):
    """CUDA's takes integers too."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, low, high, out=counts).to(values.dtype)


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    """Keeps what CUDA's fused kernels keep: no matrix of scores. For dry runs, since it leaves dropout out."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def install(dry: bool) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each kernel that is overridden
        _registrations.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
        if dry:
            _registrations.impl("scaled_dot_product_attention", _fused_attention, "AutogradCUDA")
        _registrations.impl("histc", _histc, "CUDA", allow_override=True)
        for name in "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss":
            for overload in getattr(torch.ops.aten, name).op_overloads() if hasattr(torch.ops.aten, name) else ():
                _registrations.impl(overload, lambda *_: False, "CUDA")
