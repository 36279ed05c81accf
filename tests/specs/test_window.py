import itertools

import pytest
import torch

from tilework.errors import InvalidArguments
from tilework.specs.window import Slide, Window


def test_output_sizes_are_pytorchs():
    for size, kernel, stride, dilation, ceil in itertools.product(
        (7, 8, 9), (1, 2, 3), (1, 2, 4), (1, 2), (False, True)
    ):
        for padding in range(kernel // 2 + 1):
            arguments = kernel, stride, padding, dilation, ceil
            expected = torch.nn.functional.max_pool1d(torch.zeros(1, 1, size), *arguments).shape[2:]
            assert Window.of("pool", [size], *arguments).output_shape("pool", [size]) == expected


def test_padding_takes_numbers_pairs_and_names():
    def pads(padding, stride=1):
        return [axis[3:] for axis in Window.of("conv", (8, 9), 4, stride, padding).axes]

    assert pads(2) == [(2, 2), (2, 2)]
    assert pads([1, (0, -1)]) == [(1, 1), (0, -1)]
    assert pads("valid") == [(0, 0), (0, 0)]
    assert pads("same") == [(1, 2), (1, 2)]
    assert pads("same_lower", stride=2) == [(1, 1), (2, 1)]


def test_a_transposed_size_is_the_least_that_gives_the_input():
    axis = Slide(kernel=3, stride=2, dilation=2, before=1, after=0)
    size = axis.transposed_size(5)
    assert (axis.output_size(size - 1), axis.output_size(size)) == (4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": 0}, "kernel must hold integers from 1"),
        ({"kernel": 2.5}, "got 2.5"),
        ({"kernel": (1, 2, 3)}, "one for each of 2 spatial axes"),
        ({"kernel": 1, "stride": ()}, "stride needs one value"),
        ({"kernel": 1, "padding": -1}, "padding must hold"),
        ({"kernel": 1, "padding": "full"}, "unknown padding 'full'"),
        ({"kernel": 4, "dilation": 3}, r"kernel of 4 \(dilated to 10\) is larger than the padded input of 8"),
    ],
)
def test_impossible_geometry_is_named(arguments, message):
    with pytest.raises(InvalidArguments, match=f"conv: .*{message}"):
        Window.of("conv", (8, 8), **arguments).output_shape("conv", (8, 8))
