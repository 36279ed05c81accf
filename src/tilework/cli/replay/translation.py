"""From a logged execution to the arguments that `bench` takes for the same problem."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from tilework.cli.cases import Case, options_of, read_cases
from tilework.cli.replay.log import Execution
from tilework.cli.words import BadInput

# Version 0 joins the name and the type with `_`, and version 1 with `:`.
_TENSOR = re.compile(r"(\w+?)[_:]((?:bf|[fsu])\d+(?:_e\dm\d)?|e8m0):(\w*):(\w+):(\w*)(?:\S*_mask(\d+))?\S*")
_ATTRIBUTES = {"attr-post-ops", "attr-scales", "attr-zero-points", "attr-fpmath"}
# Tilework is always strict, and an integer network's scales do not change its time.
_HARMLESS = {"attr-scratchpad", "attr-deterministic", "attr-acc-mode", "rnn_data_qparams"}

Options = dict[str, str]


class _Tensor(NamedTuple):
    dtype: str
    tag: str
    mask: str


class _Line:
    def __init__(self, execution: Execution) -> None:
        self.propagation = execution.propagation
        self.auxiliary = dict(word.partition(":")[::2] for word in execution.auxiliary.split())
        self._tensors: list[tuple[str, _Tensor]] = []
        for found in filter(None, map(_TENSOR.fullmatch, execution.tensors.split())):
            name, dtype, properties, form, tag, mask = found.groups("")
            if form not in ("blocked", "any") and not name.startswith("wei"):
                raise BadInput(f"{name} is in the format {form}")
            # Where oneDNN chose the layout, or weights were packed for it, Tilework chooses too.
            is_chosen = "a" in properties or (
                name.startswith("wei") and not (tag.isalpha() and tag.islower())
            )
            self._tensors.append((name, _Tensor(dtype, "any" if is_chosen else tag, mask)))

    def all(self, *names: str) -> list[_Tensor]:
        """A gradient stands for its tensor, if that is not there itself."""
        for prefix in ("", "diff_"):
            wanted = re.compile(rf"{prefix}(?:{'|'.join(names)})\d*")
            if found := [tensor for name, tensor in self._tensors if wanted.fullmatch(name)]:
                return found
        return []

    def one(self, *names: str) -> _Tensor:
        if not (found := self.all(*names)):
            raise BadInput(f"the line has no {names[0]}")
        return found[0]

    @property
    def src(self) -> _Tensor:
        return self.one("src", "data", "src_layer")

    @property
    def dst(self) -> _Tensor:
        return (self.all("dst", "dst_layer") or [self.src])[0]

    def algorithm(self, prefix: str) -> str:
        return self.auxiliary.get("alg", "").removeprefix(prefix)

    @property
    def direction(self) -> str:
        known = {"forward_inference": "FWD_I", "backward_data": "BWD_D", "backward": "BWD_DW"}
        return known.get(self.propagation, "FWD_D")


def _weighted(line: _Line) -> Options:
    src, weights, dst, bias = line.src, line.one("wei"), line.dst, line.all("bia")
    directions = {"backward_data": "BWD_D", "backward_weights": "BWD_WB" if bias else "BWD_W"}
    return {
        "dir": directions.get(line.propagation, "FWD_B" if bias else "FWD_D"),
        "dt": f"{src.dtype}:{weights.dtype}:{dst.dtype}",
        "stag": src.tag,
        "wtag": weights.tag,
        "dtag": dst.tag,
        **({"bia-dt": bias[0].dtype, "bia_mask": bias[0].mask} if bias else {}),
    }


def _one_layout(line: _Line) -> Options:
    return {"dir": line.direction, "dt": line.src.dtype, "tag": line.src.tag}


def _sources(line: _Line, most: int | None = None) -> Options:
    sources = line.all("src", "data")[:most] or [line.src]
    return {
        "dir": line.direction,
        "sdt": ":".join(source.dtype for source in sources),
        "stag": ":".join(source.tag for source in sources),
        "ddt": line.dst.dtype,
        "dtag": line.dst.tag,
    }


def _eltwise(line: _Line) -> Options:
    return _one_layout(line) | {"alg": line.algorithm("eltwise_").replace("_use_dst_for_bwd", "_dst")}


def _softmax(line: _Line) -> Options:
    return _sources(line, 1) | {"alg": "logsoftmax" if "log" in line.algorithm("") else "softmax"}


def _prelu(line: _Line) -> Options:
    src, weights = line.src, line.one("wei")
    return {"dir": line.direction, "sdt": f"{src.dtype}:{weights.dtype}", "stag": f"{src.tag}:{weights.tag}"}


def _two_types(line: _Line) -> Options:
    return _one_layout(line) | {"dt": ":".join(dict.fromkeys((line.src.dtype, line.dst.dtype)))}


def _pooling(line: _Line) -> Options:
    short = {"avg_include_padding": "avg_p", "avg_exclude_padding": "avg_np"}
    return _two_types(line) | {"alg": short.get(name := line.algorithm("pooling_"), name)}


def _configuration(line: _Line) -> str:
    """benchdnn's name for the types of a recurrent network."""
    src = line.src.dtype
    state, bias = (
        (line.all(*names) or [line.src])[0].dtype for names in (("src_iter", "dst_iter"), ("bias",))
    )
    if src in ("u8", "s8"):
        return f"{state}{src}{state}{line.dst.dtype}"
    return src if bias == src else src + bias


def _recurrent(line: _Line) -> Options:
    directions = {"bidirectional_concat": "concat", "bidirectional_sum": "sum"}
    direction, activation = (line.auxiliary.get(name, "") for name in ("direction", "activation"))
    return {
        "prop": line.direction,
        "cfg": _configuration(line),
        "tag": ":".join(tensor.tag for tensor in (line.src, line.one("wei_layer"), line.dst)),
        "alg": line.algorithm("").upper(),
        "direction": directions.get(direction, direction.removeprefix("unidirectional_")),
        "activation": activation.removeprefix("eltwise_").upper(),
        "with-peephole": "true" if line.all("wei_peephole") else "",
        "with-projection": "true" if line.all("wei_proj", "wei_projection") else "",
    }


_KINDS: dict[str, tuple[str, Callable[[_Line], Options]]] = {
    "convolution": ("conv", _weighted),
    "deconvolution": ("deconv", _weighted),
    "inner_product": ("ip", _weighted),
    "matmul": ("matmul", _weighted),
    "gemm_api": ("matmul", _weighted),
    "reorder": ("reorder", _sources),
    "eltwise": ("eltwise", _eltwise),
    "binary": ("binary", lambda line: _sources(line, 2) | {"alg": line.algorithm("binary_")}),
    "sum": ("sum", _sources),
    "concat": ("concat", lambda line: _sources(line) | {"sdt": line.src.dtype}),
    "prelu": ("prelu", _prelu),
    "softmax": ("softmax", _softmax),
    "reduction": ("reduction", lambda line: _sources(line) | {"alg": line.algorithm("reduction_")}),
    "layer_normalization": ("lnorm", _two_types),
    "group_normalization": ("gnorm", _two_types),
    "batch_normalization": ("bnorm", _one_layout),
    "pooling": ("pool", _pooling),
    "resampling": (
        "resampling",
        lambda line: _sources(line) | {"tag": line.src.tag, "alg": line.algorithm("resampling_")},
    ),
    "lrn": ("lrn", lambda line: _one_layout(line) | {"alg": line.algorithm("lrn_").partition("_")[0]}),
    "shuffle": ("shuffle", _one_layout),
    "rnn": ("rnn", _recurrent),
}


def _attributes(text: str) -> Options:
    given = dict(word.partition(":")[::2] for word in text.split())
    if unknown := given.keys() - _ATTRIBUTES - _HARMLESS:
        raise BadInput(f"{min(unknown)} cannot be replayed")
    found = {name: value for name, value in given.items() if name in _ATTRIBUTES}
    if "attr-post-ops" in found:
        found["attr-post-ops"] = re.sub(r"\b(eltwise|binary)_", "", found["attr-post-ops"])
    return found


def case_of(execution: Execution) -> Case:
    """Raises BadInput, with the reason, if there is none."""
    if execution.kind not in _KINDS:
        raise BadInput("there is no such primitive")
    if not re.fullmatch(r"\w[\w:.+-]*", execution.problem):
        raise BadInput("the line has no problem")
    line, (driver, translate) = _Line(execution), _KINDS[execution.kind]
    numbers = {name: value for name, value in line.auxiliary.items() if name not in ("alg", "direction")}
    known = options_of(driver)
    options = {
        name: value for name, value in (numbers | translate(line)).items() if name.replace("-", "_") in known
    }
    words = [
        f"--{name}={value}" for name, value in (options | _attributes(execution.attributes)).items() if value
    ]
    (case,) = read_cases([driver, *words, execution.problem])
    return case
