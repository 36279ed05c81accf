"""benchdnn's way of writing images and windows, such as `mb2ic64_ih56oh28kh3sh2ph1`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilework.errors import InvalidArguments
from tilework.specs.window import Slide


def spatial_keys(fields: str) -> tuple[str, ...]:
    return tuple(field + axis for field in fields for axis in "dhw")


def by_axis(size: Mapping[str, int], fields: str) -> list[dict[str, int]]:
    """The fields of each spatial axis. The first axis given sets the rank; one left out repeats the last."""
    axes: list[dict[str, int]] = []
    for axis in "dhw":
        given = {field: size[field + axis] for field in fields if field + axis in size}
        if given and "i" not in given and not axes:
            raise InvalidArguments(f"i{axis} is required beside {next(iter(given))}{axis}")
        axes += [given] if "i" in given else [last | given for last in axes[-1:]]
    return axes


def image_shape(size: Mapping[str, int]) -> tuple[int, ...]:
    """Of the input: `ih7` is 7x7."""
    return tuple(axis["i"] for axis in by_axis(size, "i"))


class Geometry(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    slides: tuple[Slide, ...]

    @classmethod
    def of(cls, size: Mapping[str, int]) -> "Geometry":
        """Dilation 0 is dense. An output size implies the padding after, and by default that before."""
        axes = by_axis(size, "iokspd")
        if not axes or not all(axis.get("k") and axis.get("s", 1) for axis in axes):
            raise InvalidArguments("each axis needs an input size, a kernel and a stride, as in ih56kh3sh2")
        slides = []
        for axis in axes:
            slide = Slide(axis["k"], axis.get("s", 1), axis.get("d", 0) + 1)
            total = slide.transposed_size(axis["o"]) - axis["i"] if "o" in axis else 2 * axis.get("p", 0)
            before = axis.get("p", int(total / 2))
            slides.append(slide._replace(before=before, after=total - before))
        inputs = tuple(axis["i"] for axis in axes)
        outputs = (max(slide.output_size(length), 0) for slide, length in zip(slides, inputs, strict=True))
        return cls(inputs, tuple(outputs), tuple(slides))

    @classmethod
    def of_transposed(cls, size: Mapping[str, int]) -> "Geometry":
        """A deconvolution's slides are those of the convolution from its outputs to its inputs."""
        swapped = dict(size)
        for letter, axis in zip("dhw"[::-1], by_axis(size, "iokspd")[::-1], strict=False):
            padding = axis.get("p", 0)
            slide = Slide(axis.get("k", 1), axis.get("s", 1), axis.get("d", 0) + 1, padding, padding)
            swapped |= {field + letter: value for field, value in axis.items()}
            swapped |= {
                f"i{letter}": axis.get("o", slide.transposed_size(axis["i"])),
                f"o{letter}": axis["i"],
            }
        outputs, inputs, slides = cls.of(swapped)
        return cls(inputs, tuple(max(length, 0) for length in outputs), slides)

    @property
    def keywords(self) -> dict[str, Any]:
        """Stride, padding and dilation as our functions take them."""
        _, stride, dilation, before, after = zip(*self.slides, strict=True)
        padding = before if before == after and min(before) >= 0 else tuple(zip(before, after, strict=True))
        return {"stride": stride, "padding": padding, "dilation": dilation}
