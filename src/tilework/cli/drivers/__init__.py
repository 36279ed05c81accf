"""The operations that `check` and `bench` know, under benchdnn's names.

A driver is a `Problem` and a function that makes one from a descriptor and options.
"""

from collections.abc import Callable

from tilework.cli.drivers import ip, matmul, reorder
from tilework.cli.problem import Problem

DRIVERS: dict[str, Callable[..., Problem]] = {
    "matmul": matmul.parse,
    "ip": ip.parse,
    "reorder": reorder.parse,
}
