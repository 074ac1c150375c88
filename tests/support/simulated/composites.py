"""Operators that would ask the driver which kernel to take, or have no kernel on a CPU."""

import torch


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        additive = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = additive.masked_fill(~attn_mask, -torch.inf)
    by_formula = torch.ops.aten._scaled_dot_product_attention_math
    return by_formula(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _rms_norm(x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    gain = (mean + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * gain * (1 if weight is None else weight)).to(x.dtype), gain


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else (input_bias + hidden_bias).to(inputs))
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias.to(inputs), hidden + hidden_bias.to(hidden)
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new + update * (state - new), inputs


COMPOSITES = {
    "scaled_dot_product_attention": _attention,
    "_fused_rms_norm": _rms_norm,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
