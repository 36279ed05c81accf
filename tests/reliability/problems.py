"""Draws problems for every primitive, as benchdnn's arguments.

A family draws its options once and then many shapes, since options decide most of what is compiled.
"""

import random

FLOATS = ("f32", "f32", "bf16", "f16")
TYPES = (*FLOATS, "s8", "u8", "s32")
POST_OPS = (
    "relu",
    "sum",
    "linear:2:1",
    "add:f32:per_oc",
    "mul:bf16:per_tensor",
    "tanh",
    "clip:-1:4",
    "max:s8",
)


class Draw(random.Random):
    def of(self, *choices):
        return self.choice(choices)

    def size(self, most=70):
        """Mostly small, and often beside a multiple of a vector."""
        edge = 8 * self.randint(1, max(most // 8, 1)) + self.of(-1, 0, 0, 1)
        return min(self.of(1, self.randint(1, 6), self.randint(1, most), self.randint(1, most), edge), most)

    def shape(self, rank):
        sizes = [self.size(most) for most in (*[4] * rank, 20, 40, 300 if rank < 3 else 70)[-rank:]]
        self.shuffle(sizes)
        return sizes

    def tag(self, rank, blocked=True):
        axes = list("abcdef"[:rank])
        if self.random() < 0.4:
            self.shuffle(axes)
        if blocked and self.random() < 0.25:
            axis = self.choice(axes)
            return "".join(axes).replace(axis, axis.upper()) + f"{self.of(4, 8, 16)}{axis}"
        return "".join(axes)

    def image_tag(self):
        return self.of("abx", "axb", "axb", "aBx16b", "aBx8b")

    def post_ops(self, choices=POST_OPS):
        return "+".join(self.sample(choices, self.of(0, 0, 1, 2)))

    def direction(self, *backward):
        return self.of("FWD_D", "FWD_I", *backward)

    def windows(self, rank, transposed=False):
        text = ""
        for axis in "dhw"[-rank:]:
            kernel, stride, gap = self.of(1, 2, 3, 3, 5), self.of(1, 1, 2, 3), self.of(0, 0, 0, 1)
            extent, padding = (kernel - 1) * (gap + 1) + 1, self.randint(0, kernel // 2)
            size = self.size(40 // rank**2 + 3) + (2 * padding if transposed else extent - 1 - 2 * padding)
            text += f"_i{axis}{max(size, 1)}k{axis}{kernel}s{axis}{stride}p{axis}{padding}d{axis}{gap}"
        return text

    def image(self, rank, field="i"):
        return "".join(f"{field}{axis}{self.size(40 // rank + 2)}" for axis in "dhw"[-rank:])


def dims(sizes):
    return "x".join(map(str, sizes))


def forward_only(options):
    """A backward pass takes no attributes."""
    is_backward = options["dir"].startswith("BWD")
    return {name: value for name, value in options.items() if not (is_backward and name.startswith("attr"))}


def matmul(d):
    rank = d.of(2, 2, 3, 4)
    options = {
        "dt": d.of(*FLOATS, "bf16:bf16:f32", "u8:s8:s32", "s8:s8:f32", "u8:u8:s32", "f32:f8_e4m3:f32"),
        "stag": d.tag(rank, False),
        "wtag": d.of("any", d.tag(rank, False)),
        "dtag": d.tag(rank, False),
        "bia-dt": d.of("", "f32"),
        "attr-post-ops": d.post_ops(),
    }

    def shape():
        m, k, n, batch = d.size(), d.size(300), d.size(200), [d.size(3) for _ in range(rank - 2)]
        return f"{dims([*batch, m, k])}:{dims([*(d.of(1, size) for size in batch), k, n])}"

    return options, shape


def quantized(d):
    src, weights, group = d.of("f32", "bf16", "u8", "s8"), d.of("s8", "u8", "s4", "u4"), d.of(8, 32, 64)
    options = {
        "dt": f"{src}:{weights}:f32",
        "attr-scales": d.of("wei:per_oc", f"wei:per_ocic:{d.of('f32', 'bf16', 'e8m0')}:{group}x1"),
        "attr-zero-points": d.of("", "wei:common:2", f"wei:per_ocic:s8:{group}x1"),
    }
    return options, lambda: f"{d.size(40)}x{(k := d.size(300))}:{k}x{d.size(150)}"


def _layer(d):
    direction = d.direction("FWD_B", "BWD_D", "BWD_W", "BWD_WB")
    types = ("f32", "f32", "bf16") if "BWD" in direction else (*FLOATS, "u8:s8:f32", "s8:s8:s32")
    return forward_only({"dir": direction, "dt": d.of(*types), "attr-post-ops": d.post_ops()})


def ip(d):
    options = _layer(d) | {"stag": d.of("abx", "axb"), "wtag": d.of("any", "abx", "axb")}
    return options, lambda: f"mb{d.size()}ic{d.size(90)}{d.of('', 'iw3', 'ih2iw3')}oc{d.size(150)}"


def conv(d, transposed=False):
    rank, grouping = d.of(1, 2, 2, 2, 3), d.of("dense", "dense", "groups", "depthwise")
    options = _layer(d) | {"stag": d.image_tag(), "dtag": d.image_tag(), "wtag": d.of("any", "any", "abx")}
    windows, inputs, outputs = d.windows(rank, transposed), d.size(40), d.size(70)

    def shape():
        groups = {"dense": 1, "groups": d.randint(2, 4), "depthwise": d.size(40)}[grouping]
        ic, oc = (groups * (1 if grouping == "depthwise" else size) for size in (inputs, outputs))
        sizes = "".join(f"i{axis}{d.randint(9, 8 + 40 // rank**2)}" for axis in "dhw"[-rank:])
        return f"g{groups}mb{d.size(3)}ic{ic}oc{oc}{windows}_{sizes}"

    return options, shape


def deconv(d):
    return conv(d, transposed=True)


def pool(d):
    rank, algorithm = d.of(1, 2, 2, 3), d.of("max", "avg_p", "avg_np")
    options = {"dir": d.direction("BWD_D"), "alg": algorithm, "dt": d.of(*FLOATS), "tag": d.image_tag()}
    windows = [d.windows(rank) for _ in range(3)]
    return options, lambda: f"mb{d.size(3)}ic{d.size()}{d.of(*windows)}"


def resampling(d):
    rank = d.of(1, 2, 2, 3)
    options = {"dir": d.direction("BWD_D"), "alg": d.of("nearest", "linear"), "tag": d.image_tag()}
    return options | {
        "sdt": d.of(*FLOATS)
    }, lambda: f"mb{d.size(3)}ic{d.size(40)}{d.image(rank)}{d.image(rank, 'o')}"


def lrn(d):
    options = {"dir": d.direction("BWD_D"), "alg": d.of("across", "within"), "tag": d.image_tag()}
    size = d.of(1, 3, 5)
    return options | {"dt": d.of(*FLOATS)}, lambda: f"mb{d.size(3)}ic{d.size()}{d.image(2)}ls{size}"


def _streaming(d, rank, **options):
    return options, lambda: dims(d.shape(rank))


def reorder(d):
    rank, types = d.randint(1, 5), (*TYPES, "f8_e4m3", "f8_e5m2")
    return _streaming(d, rank, sdt=d.of(*types), ddt=d.of(*types), stag=d.tag(rank), dtag=d.tag(rank))


def eltwise(d):
    rank = d.randint(1, 4)
    algorithm = d.of(
        "relu", "gelu_erf", "gelu_tanh", "tanh", "logistic", "elu", "swish", "mish", "exp", "abs"
    )
    kind = {"dir": d.direction("BWD_D"), "alg": algorithm, "alpha": d.of(0, 0.5, 1)}
    return _streaming(d, rank, **kind, dt=d.of(*FLOATS), tag=d.tag(rank))


def _broadcast(d, rank):
    kept = [d.random() < 0.6 for _ in range(rank)]
    return lambda: (
        f"{dims(full := d.shape(rank))}:{dims(n if keep else 1 for n, keep in zip(full, kept, strict=True))}"
    )


def binary(d):
    rank = d.randint(2, 4)
    options = {"alg": d.of("add", "mul", "max", "ge", "sub"), "sdt": f"{d.of(*TYPES)}:{d.of(*TYPES)}"}
    options |= {"ddt": d.of(*TYPES), "stag": f"{d.tag(rank)}:{d.tag(rank, False)}", "dtag": d.tag(rank)}
    return options, _broadcast(d, rank)


def prelu(d):
    rank = d.randint(2, 4)
    return {"dir": d.direction("BWD_DW"), "sdt": d.of(*FLOATS), "stag": d.tag(rank)}, _broadcast(d, rank)


def reduction(d):
    rank, algorithm = d.randint(1, 4), d.of("sum", "max", "min", "mean", "norm_lp_sum")
    return {"alg": algorithm, "sdt": d.of(*FLOATS), "stag": d.tag(rank), "dtag": "abx"}, _broadcast(d, rank)


def summed(d):
    rank = d.randint(1, 4)
    types = ":".join(d.of(*FLOATS) for _ in range(d.randint(2, 4)))
    return _streaming(d, rank, sdt=types, stag=d.tag(rank), dtag=d.tag(rank))


def softmax(d):
    rank, dtype = d.randint(1, 4), d.of(*FLOATS)
    kind = {"dir": d.direction("BWD_D"), "alg": d.of("softmax", "logsoftmax"), "axis": d.randrange(rank)}
    return _streaming(d, rank, **kind, sdt=dtype, ddt=dtype, stag=d.tag(rank))


def _norm(d, *flags):
    direction = d.direction("BWD_D", "BWD_DW")
    return {"dir": direction, "dt": d.of(*FLOATS), "flags": d.of("C", "CH", *flags)}


def lnorm(d):
    rank = d.randint(2, 4)
    return _streaming(d, rank, **_norm(d, "CM", "GCH"), tag=d.tag(rank, False))


def bnorm(d):
    rank = d.randint(1, 3)
    return _norm(d, "GCH", "CHR") | {
        "tag": d.image_tag()
    }, lambda: f"mb{d.size(5)}ic{d.size()}{d.image(rank)}"


def gnorm(d):
    def shape():
        return f"g{(groups := d.size(8))}mb{d.size(3)}ic{groups * d.size(20)}{d.image(2)}"

    return _norm(d, "GCH") | {"tag": d.of("abx", "axb")}, shape


def concat(d):
    rank = d.randint(1, 4)
    axis = d.randrange(rank)

    def shape():
        full = d.shape(rank)
        return ":".join(dims([*full[:axis], d.size(20), *full[axis + 1 :]]) for _ in range(3))

    return {"axis": axis, "sdt": d.of(*TYPES), "ddt": d.of(*TYPES), "stag": d.tag(rank)}, shape


def shuffle(d):
    group = d.of(1, 2, 3, 8)
    options = {"dir": d.direction("BWD_D"), "group": group, "dt": d.of(*FLOATS), "tag": d.image_tag()}
    return options, lambda: dims([d.size(3), group * d.size(12), d.size(9), d.size(20)])


def rope(d):
    options = {"pairs": d.of("halves", "interleaved"), "dt": d.of(*FLOATS)}
    return options, lambda: dims([d.size(3), d.size(4), d.size(20), 2 * d.size()])


def embedding(d):
    return {"dt": d.of(*FLOATS)}, lambda: f"{d.size(4)}x{d.size(30)}:{d.size(99)}x{d.size(300)}"


def sdpa(d):
    mask = d.of("none", "causal_top_left", "causal_bottom_right", "buffer", "boolean", "key_padding")
    options = {"dir": d.direction("BWD_D"), "dt": d.of("f32", "bf16"), "mask_type": mask}
    options |= {"qtag": d.of("abx", "acbd"), "window": d.of("", "", 9), "softcap": d.of("", "", 30)}
    depth, width = d.size(90), d.size(90)

    def shape():
        batch, groups, queries, keys = d.size(2), d.size(2), d.size(150), d.size(300)
        heads = groups * d.of(1, 1, 3)
        parts = (batch, heads, queries, depth), (batch, groups, depth, keys), (batch, groups, keys, width)
        return ":".join(map(dims, parts))

    return options, shape


def rnn(d):
    algorithm = d.of(
        "vanilla_rnn", *["vanilla_lstm"] * 2, "vanilla_gru", "lbr_gru", "vanilla_augru", "lbr_augru"
    )
    direction, is_lstm = d.direction("BWD_D", "BWD_W", "BWD_WB", "BWD_DW"), algorithm == "vanilla_lstm"
    integers = ("u8u8u8u8", "f32u8f32f32") if direction == "FWD_I" else ()
    options = {
        "alg": algorithm,
        "activation": d.of("tanh", "logistic"),  # ReLU's kink would magnify a rounding
        "direction": d.of("left2right", "right2left", "concat", "sum"),
        "dir": direction,
        "cfg": d.of(*FLOATS, "bf16f32", *integers),
        "tag": f"{d.tag(3, False)}:{d.of('any', 'abx', 'abdec')}:{d.tag(3, False)}",
        **{f"with-{part}": d.of("true", "") if is_lstm else "" for part in ("peephole", "projection")},
    }

    def shape():
        layers, hidden = d.size(3), d.size()
        state = d.size() if options["with-projection"] else hidden
        inputs = state if layers > 1 else d.size(90)
        return f"l{layers}t{d.size(6)}mb{d.size(40)}sic{state}slc{inputs}dhc{hidden}dic{state}"

    return options, shape


def brgemm(d):
    shape = f"{d.size(30)}x{(k := d.size(90))}:{k}x{d.size(90)}"  # all its sizes are compiled in
    return {"dt": d.of("f32", "bf16:bf16:f32", "u8:s8:s32"), "bs": d.size(3)}, lambda: shape


def grouped(d):
    options = {"dt": d.of(*FLOATS), "wtag": d.of("any", "abx", "acb")}
    return options, lambda: f"{d.size()}x{(k := d.size(200))}:{d.size(6)}x{k}x{d.size(100)}"


def sparse(d):
    options = {"dt": d.of(*FLOATS), "encoding": d.of("csr", "csc", "coo"), "density": d.of(0.02, 0.3, 1)}
    return options, lambda: f"{d.size(100)}x{(k := d.size(200))}:{k}x{d.size(200)}"


FAMILIES = (
    *(matmul, quantized, ip, conv, deconv, pool, resampling, lrn, reorder, eltwise, binary, prelu, reduction),
    *(summed, softmax, lnorm, bnorm, gnorm, concat, shuffle, rope, embedding, sdpa, brgemm, grouped, sparse),
    rnn,
)
_DRIVERS = {quantized: "matmul", summed: "sum"}


def draw(family, seed, count):
    """The arguments of up to `count` problems with the same options."""
    options, shape = family(Draw(f"{family.__name__} {seed}"))
    words = [f"--{name}={value}" for name, value in options.items() if value != ""]
    return [_DRIVERS.get(family, family.__name__), *words, *dict.fromkeys(shape() for _ in range(count))]
