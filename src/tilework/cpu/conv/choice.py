"""The cost model's choice among the methods."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from tilework import jit
from tilework.cpu.conv.direct import method as direct
from tilework.cpu.conv.layer import Layer
from tilework.cpu.conv.method import Method
from tilework.cpu.conv.schedule import is_prepared
from tilework.cpu.conv.weights import Form
from tilework.cpu.conv.winograd import method as winograd
from tilework.cpu.conv.winograd import space_to_depth
from tilework.cpu.implementation import require
from tilework.errors import Unimplemented
from tilework.specs.convolution import ConvolutionSpec

_PREPARED_BYTES_PER_CYCLE = 3
_WORTH_ROUNDING = 10_000  # cycles that Winograd's method must save, as it is inexact even on small integers

# Each gives the methods of its family that can do a layer, or raises Unimplemented with the reason.
FAMILIES: dict[str, Callable[[Layer, jit.Target], Sequence[Method]]] = {
    "winograd_stem": space_to_depth.methods,
    "winograd": winograd.methods,
    "small_groups": direct.small_groups,
    "few_outputs": direct.few_outputs,
    "few_inputs": direct.few_inputs,
    "direct": direct.dense,
}


class _Priced(Protocol):
    @property
    def cycles(self) -> int: ...


AnyOffer = TypeVar("AnyOffer", bound=_Priced)


class Offer(NamedTuple):
    form: Form
    cycles: int


def best(family: str, spec: ConvolutionSpec, layer: Layer, target: jit.Target) -> Offer:
    wanted, is_winograd = spec.algorithm, family.startswith("winograd")
    require(wanted == "auto" or wanted.startswith("winograd") == is_winograd, f"the algorithm is {wanted}")
    methods = [*FAMILIES[family](layer, target)]
    if spec["weights"].is_plain and not spec.form:
        methods += [
            replace(method, is_live=True) for method in methods if isinstance(method, winograd.Winograd)
        ]
    forms = [Form(layer.filter, method) for method in methods]
    if wanted.startswith("winograd_"):
        forms = [form for form in forms if form.method.name == wanted]
        require(forms, f"the kernel is too large for {wanted}")
    if spec.form:
        forms = [form for form in forms if form == spec.form]
        require(forms, f"the weights are prepared for {spec.form}")
        return Offer(forms[0], 0)

    def offer(form: Form) -> Offer:
        is_ready = spec["weights"].is_any or is_prepared(spec, form)
        preparing = 0 if is_ready else form.starts()[1] // _PREPARED_BYTES_PER_CYCLE
        return Offer(form, form.method.cycles(layer) + preparing + is_winograd * _WORTH_ROUNDING)

    return min(map(offer, forms), key=lambda offer: offer.cycles)


def cheapest(family: str, families: Iterable[str], offer_of: Callable[[str], AnyOffer]) -> AnyOffer:
    """The family's best offer, unless a family later in the list looks faster."""
    offer, names = offer_of(family), list(families)
    for later in names[names.index(family) + 1 :]:
        cycles = offer.cycles
        with suppress(Unimplemented):
            cycles = offer_of(later).cycles
        if cycles < offer.cycles:
            raise Unimplemented(f"it would take about {offer.cycles} cycles, and {later} {cycles}")
    return offer
