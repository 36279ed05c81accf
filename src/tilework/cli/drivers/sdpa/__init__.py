"""Attention, written as the shapes of Q, K transposed and V: `1x12x384x64:1x12x64x384:1x12x384x64`."""

from typing import Annotated

from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.backward import DataDirection
from tilework.cli.drivers.sdpa.backward import SdpaBackward
from tilework.cli.drivers.sdpa.masking import Masking, MaskType
from tilework.cli.drivers.sdpa.problem import Sdpa
from tilework.cli.quantization import Scales, ZeroPoints
from tilework.cli.syntax import Tag, Types
from tilework.cli.tensor import Tensor
from tilework.cli.values import SmallIntegers, Uniform
from tilework.errors import InvalidArguments
from tilework.layout import data_type

# Dot products are exact, and scores have a deviation of 1.7: no key dominates, nor do they average out.
_KEYS = SmallIntegers(0.25)
_VALUES = Uniform(-1, 1)
_TRANSPOSE = str.maketrans("cdCD", "dcDC")


def parse(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_I",
    dt: Types = ("f32",),
    qtag: Tag = "abx",
    ktag: Tag = "abdc",
    vtag: Tag = "abx",
    dtag: Tag = "abx",
    mask_type: MaskType = "none",
    window: Annotated[int | None, syntax.integer] = None,
    softcap: Annotated[float | None, syntax.real] = None,
    attr_scales: Scales = (),
    attr_zero_points: ZeroPoints = (),
) -> Sdpa | SdpaBackward:
    query, key, value = _shapes(descriptor)
    if len(dt) not in (1, 4):
        raise InvalidArguments("--dt takes one type, or q:k:v:dst")
    dt = dt if len(dt) == 4 else dt * 4
    ktag = Tensor(key, dt[1], ktag, "bgdk").tag.translate(_TRANSPOSE)  # the primitive takes K itself
    arguments = {
        "query": Tensor(query, dt[0], qtag, "bhqd"),
        "key": Tensor((*key[:2], key[3], key[2]), dt[1], ktag, "bgkd", _KEYS),
        "value": Tensor(value, dt[2], vtag, "bgkv", _VALUES if data_type(dt[2]).is_float else _KEYS),
        "dst": Tensor((*query[:3], value[3]), dt[3], dtag, "bhqv"),
    }
    masking = Masking(mask_type, window, batch=query[0], queries=query[2], keys=key[3])
    if mask := masking.tensor(dt[0] if data_type(dt[0]).bits > 8 else "f32"):
        arguments["mask"] = mask
    forward = Sdpa(arguments, Attributes(quantization=attr_scales + attr_zero_points), masking, softcap)
    return SdpaBackward(forward) if dir == "BWD_D" else forward


def _shapes(descriptor: str) -> list[tuple[int, ...]]:
    shapes = syntax.shapes(descriptor)
    if list(map(len, shapes)) != [4, 4, 4] or len({shape[0] for shape in shapes}) > 1:
        raise InvalidArguments(
            "expected Q:K^T:V with four axes each and one batch size, as in 2x8x32x64:2x8x64x48:2x8x48x64"
        )
    return shapes
