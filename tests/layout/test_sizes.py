import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilework.layout import RUNTIME, MemoryDesc, sizes

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
trees = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-8, 8),
    lambda parts: st.tuples(st.sampled_from(ARITHMETIC), parts, parts),
    max_leaves=8,
)
values = st.fixed_dictionaries({"a": st.integers(1, 9), "b": st.integers(0, 9)})


def compute(tree, names):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    function, left, right = tree
    function = {min: sizes.minimum, max: sizes.maximum}.get(function, function)
    return function(compute(left, names), compute(right, names))


def passes(guards, assumptions):
    checks = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
    return all(checks[relation](assumptions.value(difference), 0) for difference, relation in guards)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(trees, trees, st.sampled_from(RELATIONS), values, values)
def test_an_answer_holds_wherever_its_guards_do(left, right, relation, first, second):
    try:
        expected = [[compute(tree, names) for tree in (left, right)] for names in (first, second)]
    except ZeroDivisionError:
        return
    symbols = {"a": sizes.symbol("a"), "b": sizes.symbol("b", least=0)}
    x, y = compute(left, symbols), compute(right, symbols)
    with sizes.assuming({symbols[name]: first[name] for name in symbols}) as assumptions:
        answer = relation(x, y)
    other = sizes.Assumptions({symbols[name]: second[name] for name in symbols})

    assert [assumptions.value(x), assumptions.value(y)] == expected[0]
    assert sizes.bounds(x)[0] <= expected[1][0] <= sizes.bounds(x)[1]
    assert answer == relation(*expected[0])
    assert passes(assumptions.guards.values(), assumptions)
    if passes(assumptions.guards.values(), other):
        assert answer == relation(*expected[1])


def test_exact_divisions_leave_polynomials():
    b, s = sizes.symbol("b"), sizes.symbol("s")
    assert (b * s * 384) // (s * 12) is 32 * b
    assert ((b + s) * s * 64) // (b + s) is s * 64
    assert sizes.same((s * 64 + 5) % 32, 5)


def test_what_always_holds_needs_no_guard():
    s = sizes.symbol("s")
    with sizes.assuming({s: 5}) as assumptions:
        assert s > 0 and s != RUNTIME and 2 * s > s and s * 4 < 2**63
    assert not assumptions.guards


def test_int_pins_a_size():
    s = sizes.symbol("s")
    with sizes.assuming({s: 5}) as assumptions:
        assert list(range(s)) == [0, 1, 2, 3, 4]
    assert [str(guard) for guard in assumptions.guards.values()] == ["s-5 == 0"]
    with pytest.raises(TypeError, match="no value"):
        int(s)


def test_descriptors_take_symbolic_sizes():
    b, s = sizes.symbol("b"), sizes.symbol("s")
    with sizes.assuming({b: 2, s: 5}) as assumptions:
        heads = MemoryDesc((b, s, 384), "f32").reshape((b, s, 12, 32)).permute((0, 2, 1, 3))
    assert sizes.same(heads.strides, (384 * s, 32, 384, 1))
    assert passes(assumptions.guards.values(), sizes.Assumptions({b: 70, s: 2}))
