"""ONNX Runtime's own operators, against its own kernels."""

import numpy as np
import pytest
from graphs import random
from onnx_models import check, matrix, model


@pytest.mark.parametrize(
    "options", ["", ", do_rotary=1, local_window_size=3", ", do_rotary=1, rotary_interleaved=1, softcap=2.0"]
)
def test_group_query_attention_prefills_and_decodes(options):
    proto = model(
        f"""g (float[b, n, 64] q, float[b, n, 32] k, float[b, n, 32] v,
            float[b, 2, p, 16] pk, float[b, 2, p, 16] pv, int32[b] last, int32 total)
            => (float[b, n, 64] y, float[b, 2, t, 16] keys, float[b, 2, t, 16] values) {{
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>(
                q, k, v, pk, pv, last, total{", cos, sin" * bool(options)})
        }}""",
        cos=np.cos(random(20, 8)),
        sin=np.sin(random(20, 8)),
    )

    def feed(new, past):
        shapes = {
            "q": (2, new, 64),
            "k": (2, new, 32),
            "v": (2, new, 32),
            "pk": (2, 2, past, 16),
            "pv": (2, 2, past, 16),
        }
        arrays = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        return arrays | {
            "last": np.full(2, new + past - 1, np.int32),
            "total": np.array(new + past, np.int32),
        }

    check(proto, feed(6, 0), feed(1, 6), feed(1, 7))


def test_multi_head_attention_with_rotary_embedding():
    proto = model(
        """g (float[b, n, 32] x, float[b, m, 32] z, int32[b, m] keep, int64[b, n] places)
            => (float[b, n, 32] y) {
            q = com.microsoft.RotaryEmbedding(x, places, cos, sin)
            y = com.microsoft.MultiHeadAttention<num_heads=2>(q, z, z, bias, keep)
        }""",
        cos=np.cos(random(9, 8)),
        sin=np.sin(random(9, 8)),
        bias=random(96),
    )
    keep, places = np.int32([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]]), np.int64([[0, 1, 2], [8, 4, 5]])
    check(proto, {"x": random(2, 3, 32), "z": random(2, 5, 32), "keep": keep, "places": places})


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_a_bert_layer_as_the_optimiser_writes_it(unidirectional):
    proto = model(
        f"""g (int32[b, n] ids, int32[b, n] segments, int32[b, n] mask)
            => (float[b, n, 32] y, float[b, n, 32] z) {{
            x, lengths = com.microsoft.EmbedLayerNormalization(
                ids, segments, words, places, kinds, gain, shift, mask)
            a = com.microsoft.Attention<num_heads=2, unidirectional={unidirectional}>(x, w, bias, lengths)
            h = com.microsoft.SkipLayerNormalization(a, x, gain, shift, shift)
            g = com.microsoft.BiasGelu(h, shift)  f = com.microsoft.FastGelu(g)
            y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization(f, h, gain)
        }}""",
        **{name: random(rows, 32) for name, rows in (("words", 9), ("places", 8), ("kinds", 2))},
        gain=random(32),
        shift=random(32, seed=1),
        w=matrix(32, 96),
        bias=random(96),
    )
    ids = np.int32([[1, 8, 3, 0], [2, 2, 7, 5]])
    check(proto, {"ids": ids, "segments": ids % 2, "mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])})
