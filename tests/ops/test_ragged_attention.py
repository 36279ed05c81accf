import itertools

import numpy as np
import pytest
from guard import guarded
from ops.samples import BF16, F32, assert_same_bits, nans

import tilework as tw
from tilework import MemoryDesc
from tilework.specs.attention import AttentionSpec
from tilework.specs.attention_backward import AttentionBackwardSpec


def packed(rng, tokens, dtype=F32):
    return [guarded(rng.standard_normal((1, heads, tokens, 32)).astype(dtype)) for heads in (4, 2, 2)]


@pytest.mark.parametrize(
    ("dtype", "is_masked", "options"), [(F32, True, {}), (BF16, False, {"causal": True, "window": 20})]
)
def test_each_sequence_gives_what_it_does_alone(dtype, is_masked, options):
    rng, offsets = np.random.default_rng(0), np.cumsum([0, 8, 0, 1, 104, 0], dtype=np.int32)
    q, k, v = packed(rng, offsets[-1], dtype)
    mask = guarded(rng.random((5, 1, 104, 104)) < 0.8) if is_masked else None
    for _ in range(2):  # through Python, and then through the native gate
        out = guarded(nans(q.shape, dtype))
        tw.attention(q, k, v, mask, offsets=guarded(offsets), out=out, **options)
    for number, (start, stop) in enumerate(itertools.pairwise(offsets)):
        own = mask[number, :, : stop - start, : stop - start] if is_masked else None
        alone = tw.attention(*(x[:, :, start:stop] for x in (q, k, v)), own, **options)
        assert_same_bits(out[:, :, start:stop], alone)

    arrays = {"query": q, "key": k, "value": v, "offsets": offsets} | ({"mask": mask} if is_masked else {})
    descs = {name: MemoryDesc(x.shape, x.dtype) for name, x in (arrays | {"dst": out}).items()}
    spec = AttentionSpec(None, options.get("causal", False), None, options.get("window"), None, **descs)
    expected = spec.compute({name: x.astype(np.float64) for name, x in arrays.items()})
    np.testing.assert_allclose(out.astype(np.float64), expected, atol=1e-5 if dtype == F32 else 0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [1, 8, 16]}, "rise from 0 to the 16 tokens, but holds 1"),
        ({"offsets": [0, 8, 15]}, "holds 15"),
        ({"offsets": [0, 17, 16]}, "holds 17"),
        ({"offsets": [0, -1, 16]}, "holds -1"),
        ({"offsets": [0, 9, 16], "mask": np.ones((2, 1, 8, 8), bool)}, "at most the mask's 8, but holds 9"),
        ({"offsets": [0, 8, 16], "mask": np.ones((3, 1, 8, 8), bool)}, "does not broadcast"),
        ({"offsets": [0]}, "a vector of the sequences' starts"),
        ({"offsets": [0, 16], "lengths": [3]}, "not both"),
    ],
)
def test_wrong_offsets_are_refused(options, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.attention(*packed(np.random.default_rng(0), 16), **options)


def test_more_offsets_than_memory_holds_are_refused():
    with pytest.raises(tw.OutOfMemory):
        tw.attention(*packed(np.random.default_rng(0), 16), offsets=np.broadcast_to(np.int32(0), 1 << 60))


def test_there_is_no_backward_pass():
    x, lse = MemoryDesc((1, 2, 4, 8), "f32"), MemoryDesc((1, 2, 4), "f32")
    descs = dict.fromkeys(("query", "key", "value", "dst"), x)
    forward = AttentionSpec(None, False, None, None, None, **descs, lse=lse, offsets=MemoryDesc((3,), "s32"))
    with pytest.raises(tw.InvalidArguments, match="offsets"):
        AttentionBackwardSpec.after(forward, None, **{f"diff_{name}": x for name in descs}).validate()
