"""benchdnn's `--attr-scales` and `--attr-zero-points`, such as `src:common:0.5+wei:per_ocic:f16:32x1`."""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import tilework as tw
from tilework.cli import syntax
from tilework.cli.tensor import Tensor
from tilework.cli.values import OneOf, SmallIntegers, Values
from tilework.errors import InvalidArguments
from tilework.specs.quantization import Granularity
from tilework.specs.spec import indexed

_POLICIES = ("common", "per_oc", "per_ocic", "per_tensor", "per_dim_01", *(f"per_dim_{n}" for n in range(4)))


@dataclass(frozen=True)
class Parameter:
    """The scales, or the zero points, of one argument."""

    kind: type[Granularity]
    argument: str
    policy: str  # or a mask in digits
    value: float | None  # of a common one
    dtype: str | None
    groups: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.argument}_{self.kind.field}"

    @property
    def is_exact(self) -> bool:
        """Whether it rounds nothing on test data."""
        return self.kind is tw.ZeroPoints or self.value is None or abs(math.frexp(self.value)[0]) == 0.5

    def granularity(self, of: Tensor) -> Granularity:
        return self.kind(self._mask(of), self.groups, self.dtype)

    def tensor(self, of: Tensor) -> Tensor:
        how = self.granularity(of)
        shape = how.desc(of.stored_desc()).shape
        return replace(of.broadcast(how.mask, how.dtype.name), shape=shape, values=self._values(of))

    def _mask(self, of: Tensor) -> int:
        rank, is_matmul = len(of.shape), of.axes.endswith(("MK", "KN", "MN"))
        match self.policy:
            case "common":
                return 0
            case "per_oc":
                return 1 << (rank - 1 if is_matmul else 0 if self.argument == "weights" else 1)
            case "per_ocic":
                return 0b11 << (rank - 2 if is_matmul else 0)
            case "per_tensor":
                return (1 << rank) - 1
            case digits if digits.isdecimal():
                return int(digits)
            case per_dim:
                return sum(1 << int(axis) for axis in per_dim.removeprefix("per_dim_"))

    def _values(self, of: Tensor) -> Values:
        if self.value is not None:
            return OneOf((self.value,))
        if self.kind is tw.ZeroPoints:
            return SmallIntegers()
        # The scales of integer weights take over the factor that keeps sums small.
        unit = of.values.scale if isinstance(of.values, SmallIntegers) and not of.is_float else 1.0
        return OneOf((unit / 2, unit, unit * 2))


def _argument(text: str) -> str:
    if found := re.fullmatch(r"m?src([0-9]{0,3})", text):
        return indexed("src", int(found[1] or 0))
    return syntax.one_of("wei", "dst", "src", "query", "key", "value")(text).replace("wei", "weights")


def _parameter(kind: type[Granularity], text: str) -> Parameter:
    argument, policy, *rest = syntax.fields(text, 5)
    policy = policy if policy.isdecimal() else syntax.one_of(*_POLICIES)(policy)
    value = syntax.real(rest.pop(0)) if re.match(r"[-+.0-9]", rest[0]) else None
    if value is not None and (policy not in ("common", "0") or (kind is tw.ZeroPoints and value % 1)):
        raise InvalidArguments(f"{text!r}: only a common one takes a value, and a zero point's is whole")
    dtype, groups, *extra = rest
    if any(extra):
        raise InvalidArguments(f"{text!r} is not ARGUMENT:POLICY[:VALUE][:TYPE[:GROUPS]]")
    return Parameter(
        kind, _argument(argument), policy, value, dtype or None, syntax.dims(groups) if groups else ()
    )


def _quantize_src(text: str) -> int | str:
    return text if text == "row" else syntax.integer(text)


Parameters = tuple[Parameter, ...]
Scales = Annotated[Parameters, lambda text: tuple(_parameter(tw.Scales, part) for part in text.split("+"))]
ZeroPoints = Annotated[
    Parameters, lambda text: tuple(_parameter(tw.ZeroPoints, part) for part in text.split("+"))
]
QuantizeSrc = Annotated[int | Literal["row"] | None, _quantize_src]
