"""Micro-kernels for authors of their own loops: a batch-reduce product, and the packing of its B.

Each runs on the calling thread, from Python with every address checked or through a C function pointer.
"""

from tilework.ukernel.brgemm import AttrParams, Brgemm
from tilework.ukernel.transform import PackType, Transform

__all__ = ["AttrParams", "Brgemm", "PackType", "Transform"]
