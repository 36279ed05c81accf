import numpy as np
import pytest
from jit.kernels import run

from tilework import jit
from tilework.layout import f32, s64


@pytest.mark.parametrize("bounds", [(0, 0, 1), (5, 2, 1), (0, 1, 1), (-3, 10, 4), (2, 11, 3)])
def test_loop_is_range(target, bounds):
    def trace(start, stop, step):
        total = jit.Var(0)
        for i in jit.loop(start, stop, step):
            total.value += i + 100
        return total.value

    assert run(target, trace, *bounds) == sum(i + 100 for i in range(*bounds))


def test_the_last_block_is_short(target):
    def trace(found, stop):
        cursor = jit.Var(found)
        for first, length in jit.blocks(1, stop, 4):
            cursor.value.store(first * 10 + length)
            cursor.value = cursor.value.word(1)

    found = np.zeros(4, np.int64)
    run(target, trace, found, 11)
    assert found.tolist() == [14, 54, 92, 0]


def test_nested_branches_merge_their_variables(target):
    def trace(n):
        a, b = jit.Var(0), jit.Var(0)
        with jit.when(n < 2):
            with jit.when(n == 0):
                a.value = 1
            with jit.otherwise():
                b.value = 2
        with jit.otherwise():
            a.value = 3
            with jit.when(n == 3):
                b.value = a.value + 1
        return a.value * 10 + b.value

    assert [run(target, trace, n) for n in range(4)] == [10, 2, 30, 34]


def test_variables_swap_across_iterations(target):
    def fibonacci(n):
        a, b = jit.Var(0), jit.Var(1)
        for _ in jit.loop(n):
            a.value, b.value = b.value, a.value + b.value
        return a.value

    assert run(target, fibonacci, 50) == 12586269025


def test_break_leaves_only_the_innermost_loop(target):
    def trace(n):
        count = jit.Var(0)
        for i in jit.loop(n):
            for j in jit.loop(100):
                with jit.when(i > 0):
                    jit.break_if(j == i)
                count.value += 1
        return count.value

    assert run(target, trace, 5) == 100 + 1 + 2 + 3 + 4


def test_repeat_runs_until_it_breaks(target):
    def collatz(start):
        n, steps = jit.Var(start), jit.Var(0)
        with jit.repeat():
            jit.break_if(n.value == 1)
            with jit.when(n.value % 2 == 0):
                n.value //= 2
            with jit.otherwise():
                n.value = 3 * n.value + 1
            steps.value += 1
        return steps.value

    assert [run(target, collatz, n) for n in (1, 27)] == [0, 111]


def test_return_from_inside_loops_and_from_both_arms(target):
    def smallest_factor(n):
        for factor in jit.loop(2, n):
            with jit.when(n % factor == 0):
                jit.return_(factor)
        with jit.when(n < 2):
            jit.return_(-1)
        with jit.otherwise():
            jit.return_(n)
        for _ in jit.loop(n):  # nothing leads here
            jit.return_(-2)

    assert [run(target, smallest_factor, n) for n in (1, 13, 91)] == [-1, 13, 7]


def test_work_done_in_a_branch_is_not_reused_after_it(target):
    def trace(n):
        with jit.when(n > 5):
            jit.return_(n * n + 1)
        return n * n

    assert [run(target, trace, n) for n in (3, 6)] == [9, 37]


def test_conditions_may_be_known_while_tracing(target):
    def trace():
        with jit.when(False):
            jit.return_(1)
        with jit.otherwise():
            jit.return_(2)

    assert run(target, trace) == 2


def test_functions_call_each_other(target):
    def trace(words):
        second = jit.function("second", jit.Pointer, returns=jit.Pointer)(lambda words: words.word(1))
        scaled = jit.function("scaled", s64, s64)(lambda a, b: a * b)
        jit.spin_hint()
        return jit.call(scaled, jit.call_for_pointer(second, words).load(), 3)

    assert run(target, trace, np.int64([5, 7])) == 21


def test_otherwise_needs_a_when_just_before_it():
    def trace(word):
        with jit.when(word.is_null):
            pass
        word.store(1)
        with jit.otherwise():
            pass

    with pytest.raises(SyntaxError, match="directly follow"):
        run(jit.GENERIC, trace, np.int64([0]))


def test_a_variable_keeps_its_type():
    def trace():
        jit.Var(0).value = jit.constant(1, f32)

    with pytest.raises(TypeError, match="cannot take float"):
        run(jit.GENERIC, trace)
