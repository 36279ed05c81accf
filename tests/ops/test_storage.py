import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tilework as tw

FORMAT_1 = Path(__file__).with_name("format_1.safetensors")


def sample():
    """What the fixture holds."""
    codes = (np.arange(3 * 19).reshape(3, 19) % 16).astype(np.uint8)
    scales = np.float32([[1, 0.5], [2, -4], [0.25, 8]]).astype(ml_dtypes.bfloat16)
    options = {"group_size": 16, "activations": "int8", "dtype": "uint4"}
    return {
        "up": tw.QuantizedWeight(codes, scales, np.uint8([[1, 2], [3, 4], [5, 6]]), **options),
        "down": tw.QuantizedWeight(codes.astype(ml_dtypes.float8_e4m3fn), np.float32([1, 2, 3])),
        "head/weight": tw.pack(codes, "bf16"),
        "filter": tw.pack(np.arange(54, dtype=np.float32).reshape(3, 2, 3, 3)),
        "bias": np.float32([1, 2, 3])[::-1],
    }


def assert_same(got, expected):
    assert type(got) is type(expected) and (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if isinstance(got, tw.QuantizedWeight):
        assert repr(got) == repr(expected)
        got, expected = tw.dequantize(got), tw.dequantize(expected)
    elif isinstance(got, tw.PackedWeight):
        got, expected = got.unpack(), expected.unpack()
    np.testing.assert_array_equal(got, expected)


def test_a_file_of_format_1_loads_for_good():
    loaded, expected = tw.load(FORMAT_1), sample()
    assert list(loaded) == list(expected)
    for name, weight in expected.items():
        assert_same(loaded[name], weight)
    assert tw.dequantize(loaded["up"])[1, 17] == (36 % 16 - 4) * -4 and loaded["up"].codes[2, 18] == 56 % 16


def test_the_file_does_not_depend_on_the_cpu(tmp_path):
    tw.save(sample(), tmp_path / "best")
    try:
        tw.set_max_isa("generic")
        tw.save(sample(), tmp_path / "generic")
    finally:
        tw.set_max_isa("")
    assert (tmp_path / "best").read_bytes() == (tmp_path / "generic").read_bytes()


@pytest.mark.parametrize("name", ["up", "head/weight"])
def test_one_weight_comes_back_alone(tmp_path, name):
    tw.save(sample()[name], str(tmp_path / "one"))
    assert_same(tw.load(tmp_path / "one"), sample()[name])


@pytest.mark.parametrize("name", ["up", "head/weight"])
def test_experts_come_back_in_order(tmp_path, rng, name):
    make = tw.pack if name != "up" else lambda w: tw.quantize(w, "int4", group_size=8, symmetric=False)
    experts = tw.pack_experts([make(w) for w in rng.standard_normal((11, 3, 19), np.float32)])
    tw.save({"moe": experts, "moe/0": sample()[name]}, tmp_path / "experts")
    loaded = tw.load(tmp_path / "experts")
    assert type(loaded["moe"]) is tw.ExpertWeights
    for got, expected in zip([*loaded["moe"], loaded["moe/0"]], [*experts, sample()[name]], strict=True):
        assert_same(got, expected)


def test_memory_of_four_bits_comes_back_as_such(tmp_path):
    codes = np.arange(-8, 7, dtype=np.int8).reshape(3, 5)
    tw.save(tw.reorder(codes, tw.Memory(tw.MemoryDesc((3, 5), "s4"))), tmp_path / "nibbles")
    np.testing.assert_array_equal(tw.reorder(tw.load(tmp_path / "nibbles"), out_dtype="s8"), codes)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    (path := tmp_path / "weights").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        tw.save(sample(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(tmp_path, kept):
    (path := tmp_path / "short").write_bytes(FORMAT_1.read_bytes()[:kept])
    with pytest.raises(tw.InvalidArguments, match=r"load: cannot read .*short"):
        tw.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda header, tensors: header.update(format=2), "format 2, and this version reads 1"),
        (lambda header, tensors: header.pop("weights"), "lacks 'weights'"),
        (lambda header, tensors: tensors.pop("up/scales"), "disagree about 'up/scales'"),
        (lambda header, tensors: header["weights"]["up"]["parts"].pop("zero_points"), "disagree"),
        (lambda header, tensors: header["weights"]["up"].update(group_size=8), "do not broadcast"),
        (lambda header, tensors: header["weights"]["up"].update(kind="sparse"), "unknown kind"),
        (lambda header, tensors: header["weights"]["filter"]["parts"]["values"].__setitem__(0, "s32"), "s32"),
        (lambda header, tensors: tensors.update({"up/codes": np.zeros(28, np.uint8)}), "should hold 3x19"),
    ],
)
def test_an_inconsistent_file_is_refused(tmp_path, damage, message):
    with safetensors.safe_open(FORMAT_1, "numpy") as file:
        header, tensors = json.loads(file.metadata()["tilework"]), safetensors.numpy.load_file(FORMAT_1)
    damage(header, tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "odd", {"tilework": json.dumps(header)})
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.load(tmp_path / "odd")


def test_other_mistakes_are_named(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "foreign")
    with pytest.raises(tw.InvalidArguments, match=r"not written by tw\.save"):
        tw.load(tmp_path / "foreign")
    with pytest.raises(FileNotFoundError):
        tw.load(tmp_path / "missing")
    with pytest.raises(tw.InvalidArguments, match="and then a path"):
        tw.save(tmp_path / "swapped", sample())
    for wrong in ("text", None, np.ones(2)):
        with pytest.raises(tw.InvalidArguments, match="save: 'w'"):
            tw.save({"w": wrong}, tmp_path / "text")
    with pytest.raises(FileNotFoundError, match="missing/weights"):
        tw.save(sample(), tmp_path / "missing" / "weights")


def test_recurrent_weights_come_back_packed_and_are_no_array(tmp_path):
    rng = np.random.default_rng(0)
    layer = [rng.standard_normal(shape, np.float32) for shape in ((8, 2), (8, 2), (8,), (8,))]
    weights, x = tw.pack_rnn([layer, layer[::-1][2:] + layer[2:]], "bf16"), np.ones((3, 1, 2), np.float32)
    tw.save(weights, tmp_path / "lstm")
    np.testing.assert_array_equal(tw.lstm(x, tw.load(tmp_path / "lstm"))[0], tw.lstm(x, weights)[0])
    with pytest.raises(tw.InvalidArguments, match="relu: x: only lstm, gru or rnn takes"):
        tw.relu(weights)
