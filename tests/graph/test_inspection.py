import json

import pytest
from graphs import Model, random, weights

import tilework as tw
from tilework.graph import build, drawing, passes
from tilework.graph.nodes import Graph
from tilework.graph.ops.host import Host
from tilework.graph.profile import Profile
from tilework.layout import f32

ODD = 'a"];\n x [label=<b>&lt;\\N\x1b[2J'


def copy(inputs, outputs, value):
    outputs[0][...] = inputs[0]


@pytest.fixture(scope="module")
def model():
    def function(x):
        y = build.apply(lambda y: y * y, build.linear(x, weights(16, 8), weights(16)))
        return build.softmax(Host(ODD, "a test", copy, [y.type])(y), -1)

    model = Model(function, ("rows", 8))
    model.check(random(3, 8))
    return model


def test_a_profile_has_each_step(model, tmp_path):
    profile = Profile.of(lambda timings: model(random(3, 8), timings=timings))
    header, product, host, softmax, total = str(profile).splitlines()
    assert header.split() == ["step", "us", "share", "operation", "result", "kernel"]
    assert "matmul+epilogue" in product and "rowsx16:f32" in softmax and "100.0%" in total
    assert host.endswith("python") and "\x1b" not in host
    assert len(profile.table("kernel").splitlines()) == 5
    with pytest.raises(tw.InvalidArguments, match="by='size'"):
        profile.table("size")

    profile.chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events[1]["name"] == ODD and events[0]["ts"] == 0
    assert events[0]["dur"] <= events[1]["ts"] < events[2]["ts"]


def test_a_drawing_follows_the_passes(model):
    drawings = {name: drawing.draw(model.translation, name) for name in ("source", *passes.PASSES)}
    assert "epilogue" not in drawings["source"] + drawings["chains"] and "epilogue" in drawings["epilogues"]
    assert drawing.draw(model.translation) == drawings[[*passes.PASSES][-1]]
    with pytest.raises(tw.InvalidArguments, match="unknown pass 'last'"):
        drawing.draw(model.translation, "last")


def test_names_stay_text_in_a_drawing():
    x = build.input(ODD, [2], f32)
    line = drawing.dot(Graph([x], [x])).splitlines()[2]
    assert line == r'  n0 [label="a\"];\\n x [label=<b>&amp;lt;\\N\\x1b[2J\n2:f32", shape=ellipse]'
