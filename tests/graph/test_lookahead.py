import itertools

import numpy as np
from ops.samples import assert_exact, integers, wide

import tilework as tw
from tilework.graph import executable


def test_each_product_is_told_of_the_next_packed_weights(rng, monkeypatch):
    x, sizes = integers(rng, (20, 40)), (40, 96, 48, 64)
    weights = [integers(rng, (outputs, inputs)) for inputs, outputs in itertools.pairwise(sizes)]
    work, chained = [], executable.chained
    monkeypatch.setattr(executable, "chained", lambda items: work.extend(chained(items)) or work)

    @tw.fuse
    def layers(x, first, second, third):
        return tw.linear(tw.linear(tw.linear(x, first), second), third)

    assert_exact(
        layers(x, *map(tw.pack, weights)), np.linalg.multi_dot([wide(x), *(wide(w).T for w in weights)])
    )
    assert [item.step.parameters.upcoming.nbytes for item in work] == [
        weights[1].nbytes,
        weights[2].nbytes,
        0,
    ]
