"""The batch-reduce micro-kernel, written `MxK:KxN` for one product of the batch.

To the reference and to the peers it is a matmul whose K is the whole batch's.
"""

from functools import partial
from typing import Any

import numpy as np

from tilework import jit
from tilework.cli.attributes import Attributes, PostOps
from tilework.cli.contenders.contender import Call
from tilework.cli.drivers import matmul
from tilework.cli.drivers.matmul import Matmul
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Arrays
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Integer, ThreeTypes
from tilework.cli.tensor import Array, Tensor
from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import f32
from tilework.ukernel import AttrParams, Brgemm, PackType, Transform

_SCALES = {"src": "a_scales", "weights": "b_scales", "dst": "d_scales"}


class BatchReduce(Matmul):
    def __init__(self, arguments: dict[str, Tensor], attributes: Attributes, batch_size: int) -> None:
        super().__init__(arguments, attributes)
        self.batch_size = batch_size

    def tilework(self, arrays: Arrays) -> partial[Array]:
        raise Unimplemented("it is no array function")

    def direct_call(self, operands: Operands) -> Call:
        src, weights, dst = (operands[name].array for name in ("src", "weights", "dst"))
        (m, n), k = dst.shape, len(weights) // self.batch_size
        attr = self.attr
        if any(how.dtype is not f32 or how.groups for how in attr.scales.values()):
            raise Unimplemented("its scales are f32, and have no groups")
        masks: dict[str, Any] = {_SCALES[name]: how.mask for name, how in attr.scales.items()}
        sizes = m, n, k, self.batch_size, k, n, n
        kernel = Brgemm(*sizes, src.dtype, weights.dtype, post_ops=attr.post_ops, d_dtype=dst.dtype, **masks)

        a, b = self._blocks("src", m * k), weights.reshape(self.batch_size, k, n)
        a[...] = src.reshape(m, self.batch_size, k).swapaxes(0, 1).reshape(a.shape)
        if kernel.b_pack_type(src.dtype, weights.dtype) is PackType.PACK32:
            transform, plain = Transform(k, n, PackType.NO_TRANS, n, n, weights.dtype), b
            b = self._blocks("weights", transform.packed_size)
            for source, packed in zip(plain, b, strict=True):
                transform.execute(source, packed)
        offsets = np.outer(np.arange(self.batch_size), [a[0].nbytes, b[0].nbytes])

        run = partial(kernel.execute, a, b, offsets, dst)
        if kernel.is_execute_postops_valid:
            arrays = [operands[name].array for _, names in self.attributes.chain() for name in names]
            params = AttrParams(
                arrays, **{_SCALES[name]: operands[f"{name}_scales"].array for name in attr.scales}
            )
            run = partial(kernel.execute_postops, a, b, offsets, None, dst, params)
        return Call(run, np.asarray, f"brgemm:{jit.current_target().name}")

    def _blocks(self, name: str, size: int) -> Array:
        return Operand(name, Tensor((self.batch_size, size), self.tensors[name].dtype, "ab", "..")).array


def parse(
    descriptor: str,
    *,
    dt: ThreeTypes = ("f32", "f32", "f32"),
    bs: Integer = 1,
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> BatchReduce:
    one = matmul.parse(descriptor).tensors
    src, weights = one["src"].shape, one["weights"].shape
    if len(src) != 2 or min(bs, *src, *weights) < 1:
        raise InvalidArguments(
            "expected two matrices that are not empty, as in 32x64:64x64, and --bs from 1 up"
        )
    (m, k), (_, n) = src, weights
    whole = matmul.parse(
        f"{m}x{bs * k}:{bs * k}x{n}", dt=dt, attr_post_ops=attr_post_ops, attr_scales=attr_scales
    )
    return BatchReduce(whole.arguments, whole.attributes, bs)
