"""The operations that `check` and `bench` know, under benchdnn's names.

A driver is a `Problem` and a function that makes one from a descriptor and options.
"""

from collections.abc import Callable

from tilework.cli.drivers import (
    brgemm,
    conv,
    graph,
    grouped,
    ip,
    matmul,
    movement,
    norms,
    pointwise,
    reductions,
    reorder,
    rnn,
    sdpa,
    sparse,
    windows,
)
from tilework.cli.problem import Problem

DRIVERS: dict[str, Callable[..., Problem]] = {
    "matmul": matmul.parse,
    "ip": ip.parse,
    "conv": conv.parse_conv,
    "deconv": conv.parse_deconv,
    "brgemm": brgemm.parse,
    "grouped": grouped.parse,
    "sparse": sparse.parse,
    "reorder": reorder.parse,
    "eltwise": pointwise.parse_eltwise,
    "binary": pointwise.parse_binary,
    "prelu": pointwise.parse_prelu,
    "sum": pointwise.parse_sum,
    "softmax": reductions.parse_softmax,
    "reduction": reductions.parse_reduction,
    "lnorm": norms.parse_lnorm,
    "gnorm": norms.parse_gnorm,
    "bnorm": norms.parse_bnorm,
    "pool": windows.parse_pool,
    "resampling": windows.parse_resampling,
    "lrn": windows.parse_lrn,
    "concat": movement.parse_concat,
    "shuffle": movement.parse_shuffle,
    "rope": movement.parse_rope,
    "embedding": movement.parse_embedding,
    "sdpa": sdpa.parse,
    "attention": sdpa.parse,
    "rnn": rnn.parse,
    "graph": graph.parse,
}
