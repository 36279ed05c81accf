"""What speech models need besides: short-time Fourier transforms, and noise."""

from collections.abc import Callable, Sequence

import numpy as np

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Node, Type, Values, describe
from tilework.graph.ops.host import Host
from tilework.layout import f32
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site
from tilework.onnx.tensors import element_type
from tilework.specs.window import Window

_LONGEST_FRAME = 4096  # the basis grows with its square


@operator("STFT")
def stft(
    at: Site,
    signal: Node,
    step: Node,
    window: Node | None = None,
    length: Node | None = None,
    *,
    onesided: int,
) -> Node:
    """As a strided convolution with the Fourier basis."""
    if signal.ndim not in (2, 3) or not (window or length):
        raise InvalidArguments(
            f"expected a signal [batch, length, 1] and a frame, got {describe(signal.shape)}"
        )
    frame, stride = int(window.size if window else at.number(length or 0)), int(at.number(step))
    if signal.shape[2:] not in ((), (1,)) or frame > _LONGEST_FRAME:
        raise Unimplemented(f"complex signals, and frames of more than {_LONGEST_FRAME}")
    spectra = (np.fft.rfft if onesided else np.fft.fft)(np.eye(frame), axis=0)
    basis = build.constant(np.stack([spectra.real, spectra.imag], 1).reshape(-1, 1, frame).astype(np.float32))
    basis = build.apply(lambda a, b: a * b, basis, window) if window else basis
    samples = build.reshape(signal, (signal.shape[0], 1, signal.shape[1]))
    bins = build.conv(samples, basis, None, Window.of("STFT", samples.shape[2:], frame, stride))
    return build.reshape(build.transpose(bins), (bins.shape[0], bins.shape[2], len(spectra), 2))


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    at: Site,
    like: Node | None = None,
    *,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Node:
    generator = np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))

    def draw(inputs: Sequence[Values], outputs: Sequence[Values], value: Callable[[int], int]) -> None:
        outputs[0][...] = generator.standard_normal(outputs[0].shape, np.float32)

    noise = Host("noise", "it has a state", draw, [Type(like.shape if like else tuple(shape), f32)])()
    return build.apply(
        lambda x: x * scale + mean, noise, dtype=like.dtype if like and not dtype else element_type(dtype)
    )
