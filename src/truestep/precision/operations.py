"""The names of PyTorch's operations, grouped into the families that AMP levels cast alike."""

import torch

from truestep._support import private

_OPERATORS = {
    "add": "__add__ __radd__",
    "sub": "__sub__ __rsub__ subtract rsub",
    "mul": "__mul__ __rmul__ multiply",
    "div": "__truediv__ __rtruediv__ __rdiv__ true_divide divide",
    "pow": "__pow__ __rpow__",
    "matmul": "__matmul__ __rmatmul__ linalg_matmul",
    "cat": "concat concatenate",
}
_USUAL_NAME = {alias: name for name, aliases in _OPERATORS.items() for alias in aliases.split()}


def names(text: str) -> frozenset[str]:
    """Return the set of operations named in the space-separated `text`, with all their aliases.

    "add" also gives "__add__" and "__radd__", for example.
    """
    usual = [usual_name(word) for word in text.split()]
    return frozenset(usual).union(*(_OPERATORS.get(name, "").split() for name in usual))


def usual_name(name: str) -> str:
    """Return the usual name for an alias of an operation: "add" for "__radd__"."""
    return _USUAL_NAME.get(name, name)


def _pools(dimensions: str) -> str:
    """Return the space-separated names of the pooling functions for dimensions such as "123"."""
    kinds = "avg_pool{}d adaptive_avg_pool{}d lp_pool{}d"
    maxima = "max_pool{}d adaptive_max_pool{}d fractional_max_pool{}d"
    kinds = " ".join([kinds, maxima, maxima.replace("{}d", "{}d_with_indices")])
    return " ".join(kinds.replace("{}", dimension) for dimension in dimensions)


RECURRENT = names("lstm gru rnn_tanh rnn_relu")
PRODUCTS = RECURRENT | names(
    """linear bilinear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum tensordot
    linalg_multi_dot linalg_vecdot chain_matmul conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d convolution conv_tbc lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention multi_head_attention_forward"""
)
LOSSES = names(
    """cross_entropy linear_cross_entropy nll_loss binary_cross_entropy
    binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss huber_loss kl_div ctc_loss
    poisson_nll_loss gaussian_nll_loss cosine_embedding_loss hinge_embedding_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
    soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss"""
)
# These update running statistics in place, and accept fp32 statistics with a half input.
BATCH_NORMS = names("batch_norm instance_norm")
NORMS = BATCH_NORMS | names("layer_norm group_norm rms_norm local_response_norm")
# Results that outgrow half precision's range or digits. Autocast on CUDA keeps them in fp32.
SENSITIVE = names(
    """softmax log_softmax softmin gumbel_softmax logsumexp exp expm1 log log2 log10 log1p pow
    square reciprocal rsqrt softplus acos asin cosh sinh tan erfinv sum prod cumsum cumprod norm
    linalg_norm linalg_vector_norm linalg_matrix_norm normalize renorm dist pairwise_distance
    cosine_similarity interpolate"""
)
# Some device has no half kernel for these, so they run in fp32 on all devices.
FP32_ONLY = (
    names(
        """cdist pdist quantile nanquantile polar stft trace view_as_complex grid_sample
        affine_grid avg_pool3d lp_pool3d cholesky cholesky_solve cholesky_inverse inverse pinverse
        det logdet slogdet svd qr geqrf orgqr ormqr lu_solve triangular_solve matrix_exp"""
    )
    | {name for name in dir(private.FFT_FUNCTIONS) if name.startswith("fft_")}
    | {name for name in dir(private.LINALG_FUNCTIONS) if name.startswith("linalg_")}
) - (PRODUCTS | SENSITIVE)
# Some of the CPU's half kernels for these are missing, even where it has half units.
INCOMPLETE_ON_CPU = RECURRENT | names("interpolate")
LOOKUPS = names("embedding embedding_bag")
LAYERS = names(
    f"""relu relu6 leaky_relu elu selu celu gelu silu mish glu hardswish hardsigmoid hardtanh
    tanh dropout interpolate {_pools("123")}"""
)
ARITHMETIC = names("add sub mul div cat stack")
# These raise when their operands' dtypes differ, where arithmetic would promote.
STRICT = names(
    """dot vdot inner cross lerp addcmul addcdiv atan2 index_put index_add index_copy scatter
    scatter_add scatter_reduce masked_scatter"""
)
STRICT_IN_PLACE = names(
    """__setitem__ index_put_ index_add_ index_copy_ scatter_ scatter_add_ scatter_reduce_
    masked_scatter_ lerp_ addmm_ addmv_ addbmm_ baddbmm_"""
)
FILLS = names("masked_fill masked_fill_")
# These are never cast. Autocast would cast them to fp32 on a CPU, but not on CUDA.
NEUTRAL = names("pad max_unpool2d max_unpool3d")

_MATMUL = "matmul mm bmm mv addmm baddbmm linear"
_CROSS_ENTROPY = "cross_entropy nll_loss"
_ATTENTION = "scaled_dot_product_attention"
# Paddle's operator names, each with its counterparts in PyTorch.
_PADDLE = {
    "pool2d": _pools("2"),
    "pool3d": _pools("3"),
    "max_pool2d_with_index": "max_pool2d_with_indices",
    "depthwise_conv2d": "conv2d",
    "conv2d_transpose": "conv_transpose2d",
    "conv3d_transpose": "conv_transpose3d",
    "matmul_v2": _MATMUL,
    "linear_v2": "linear",
    "fused_gemm_epilogue": "linear",
    "flash_attn": _ATTENTION,
    "fused_attention": _ATTENTION,
    "rnn": " ".join(RECURRENT),
    "lookup_table": "embedding",
    "lookup_table_v2": "embedding",
    "softmax_with_cross_entropy": _CROSS_ENTROPY,
    "cross_entropy2": _CROSS_ENTROPY,
    "sigmoid_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "log_loss": "binary_cross_entropy",
    "pnorm": "norm linalg_norm linalg_vector_norm",
    "frobenius_norm": "norm linalg_norm linalg_matrix_norm",
    "tanh_shrink": "tanhshrink",
    "scale": "mul",
    "top_k": "topk",
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    "elementwise_mod": "remainder",
    "elementwise_floordiv": "floor_divide",
    **{f"elementwise_{name}": name for name in ("add", "sub", "mul", "div", "pow")},
    **{f"reduce_{name}": name for name in ("sum", "mean", "prod")},
    **{f"{name}2": name for name in ("reshape", "transpose", "flatten")},
    **{
        f"{kind}_interp{version}": "interpolate"
        for kind in ("nearest", "linear", "bilinear", "bicubic", "trilinear")
        for version in ("", "_v2")
    },
}
# The names to suggest for a misspelt entry of a list.
COMMON = sorted({*PRODUCTS, *NORMS, *SENSITIVE, *LAYERS, *_PADDLE} - set(_USUAL_NAME))


def look_up(name: str) -> frozenset[str]:
    """Return the names of the PyTorch operations that `name`, of PyTorch or Paddle, stands for.

    The set is empty if it names no operation.
    """
    if name in _PADDLE:
        return names(_PADDLE[name])
    for prefix in ("torch.", "nn.", "functional.", "F.", "Tensor."):
        name = name.removeprefix(prefix)
    space, _, last = name.rpartition(".")
    if space in ("linalg", "fft", "special"):
        name = f"{space}_{last}"
    spaces = (torch.nn.functional, torch.Tensor, private.TORCH_FUNCTIONS)
    known = name in FP32_ONLY | SENSITIVE or any(callable(getattr(s, name, None)) for s in spaces)
    return names(name) if known else frozenset()
