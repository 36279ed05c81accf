"""Mutated input is read, or refused with the error for bad input. TILEWORK_MUTATIONS sets how many."""

import json
import os
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from cli.test_graph import document
from cli.test_replay import LOG
from reliability.problems import FAMILIES, draw

import tilework as tw
from tilework.cli.cases import read_cases
from tilework.cli.replay.log import Log
from tilework.cli.replay.translation import case_of
from tilework.cli.words import BadInput

COUNT = int(os.environ.get("TILEWORK_MUTATIONS", 200))
NUMBERS = (
    "0",
    "1",
    "2",
    "7",
    "-1",
    "2147483648",
    "9223372036854775807",
    "1" + "0" * 30,
    "9" * 5000,
    "1e999",
    "0.5",
)
OTHERS = (
    "",
    "x",
    ":",
    "+",
    ",",
    "_",
    "=",
    ".",
    "\0",
    "\n",
    " ",
    "é",
    "²",
    "٣",
    "nan",
    "any",
    "A",
    "n",
    "u4",
    "f64",
)
VALUES = (
    None,
    True,
    -1,
    0,
    3,
    2**63,
    1.5,
    float("nan"),
    "",
    "x",
    "f32",
    [],
    [0],
    [[1]],
    [-1, 2],
    {},
    {"a": 1},
)


def mutated(text, rng):
    parts = re.findall(r"\d+|[A-Za-z]+|.", text, re.DOTALL)
    for _ in range(rng.choice((1, 1, 2, 3))):
        place = rng.randrange(len(parts))
        choices = NUMBERS if parts[place].isdigit() else (*OTHERS, parts[place] * 2, rng.choice(parts))
        parts[place] = rng.choice(choices)
    return "".join(parts)


def mutated_tree(tree, rng):
    """With one value replaced, dropped or taken from elsewhere."""
    tree = json.loads(json.dumps(tree))
    places, nodes = [], [tree]
    for node in nodes:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            nodes += [node[key]] * isinstance(node[key], dict | list)
    (node, key), (other, other_key) = rng.choices(places, k=2)
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(rng.choice((*VALUES, *[other[other_key]] * 5))))
    return tree


def share_refused(read, mutate, error):
    rng, refused = random.Random(0), 0
    for _ in range(COUNT):
        given = mutate(rng)
        try:
            read(given)
        except error:
            refused += 1
        except Exception as other:
            other.add_note(f"the input was {given!r:.3000}")
            raise
    return refused / COUNT


def test_format_tags():
    def read(tag):
        desc = tw.MemoryDesc((3, 17, 5, 2), "f32", tag)
        assert desc.is_any or desc.nbytes >= 4 * desc.size

    tags = ("nChw16c", "aBcd8b", "ABcd4b16a4b", "acdb", "axb", "OIhw16i16o", "any")
    assert 0 < share_refused(read, lambda rng: mutated(rng.choice(tags), rng), tw.InvalidArguments) < 1


def test_problem_strings():
    def mutate(rng):
        words = draw(rng.choice(FAMILIES), rng.randrange(1000), 1)
        place = rng.choice((-1, rng.randrange(1, len(words))))
        words[place] = mutated(words[place], rng)
        return words

    assert 0 < share_refused(read_cases, mutate, BadInput) < 1


def test_a_stack_of_too_many_layers_is_refused():
    assert read_cases(["rnn", "l1024t1mb1sic1"])
    for layers in (1025, 2**31):
        with pytest.raises(BadInput, match=f"at most 1024 layers, got {layers}"):
            read_cases(["rnn", f"l{layers}t1mb1sic1"])


def test_logs(tmp_path):
    def read(text):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        for execution in Log.read(tmp_path / "log").seconds:
            case_of(execution)

    lines = [line for line in LOG.splitlines() if ",exec,cpu,matmul" in line]
    assert 0 < share_refused(read, lambda rng: mutated(rng.choice(lines), rng), BadInput) < 1


def test_graph_files(tmp_path):
    def read(tree):
        (tmp_path / "graph.json").write_text(json.dumps(tree))
        read_cases(["graph", f"--case={tmp_path / 'graph.json'}"])

    assert 0 < share_refused(read, lambda rng: mutated_tree(document(), rng), BadInput) < 1


@pytest.mark.parametrize("part", ["metadata", "bytes"])
def test_weight_files(tmp_path, part):
    path, weight = tmp_path / "weights", np.ones((2, 5, 16), np.float32)
    quantized = tw.quantize(weight[0], "int4", group_size=8, symmetric=False)
    tw.save({"q": quantized, "p": tw.pack(weight[0]), "e": tw.pack_experts(weight), "a": weight[0, 0]}, path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")

    def mutate(rng):
        if part == "bytes":
            place = rng.randrange(len(content))
            return content[:place] + rng.choice((b"", b"0", b"9", rng.randbytes(1))) + content[place + 1 :]
        header = json.loads(content[8:end])
        metadata = header["__metadata__"]
        metadata["tilework"] = json.dumps(mutated_tree(json.loads(metadata["tilework"]), rng))
        return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + content[end:]

    def read(changed):
        path.write_bytes(changed)
        loaded = tw.load(path)
        with suppress(KeyError, TypeError):  # the change may have renamed it
            assert loaded["q"].shape == (5, 16)

    assert 0 < share_refused(read, mutate, tw.InvalidArguments) < 1
