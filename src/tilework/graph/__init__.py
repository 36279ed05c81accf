"""The graph compiler: whole models as one native call. These names are oneDNN Graph's model of it."""

from tilework.graph.api.compiled import CompiledPartition
from tilework.graph.api.constants import constant_cache
from tilework.graph.api.graph import Graph
from tilework.graph.api.operation import KINDS, Op
from tilework.graph.api.partition import Partition
from tilework.graph.api.tensors import LogicalTensor
from tilework.graph.profile import Profile

__all__ = [
    "KINDS",
    "CompiledPartition",
    "Graph",
    "LogicalTensor",
    "Op",
    "Partition",
    "Profile",
    "constant_cache",
]
