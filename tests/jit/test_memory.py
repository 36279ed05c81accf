"""Pointers, records and templates."""

from typing import NamedTuple

import numpy as np
import pytest
from jit.kernels import run

from tilework import jit
from tilework.layout import RUNTIME, f32, s16, s32, s64, u8


class Header(jit.Record):
    flag = jit.IntField(u8)
    small = jit.IntField(s16)
    medium = jit.IntField(s32)
    tail = jit.IntField(u8)


class Node(Header):
    size = jit.IntField()
    counters = jit.Words(2)
    next = jit.PointerField()


def test_records_are_laid_out_as_in_c():
    assert [field.offset for field in Node.fields.values()] == [0, 2, 4, 8, 16, 24, 40]
    assert (Header.nbytes, Node.nbytes, Node.index("next")) == (16, 48, 5)


def test_kernels_and_python_see_the_same_fields(target):
    def trace(array):
        first = Node(array)
        second = Node(first.next)
        second.small, second.flag = -2, first.size
        second.counters.word(1).store(first.size + 1)
        Node.at(array, 1).next = array
        return second.small.cast(s32).cast(first.size.dtype)

    nodes = np.zeros((2, Node.nbytes // jit.WORD), np.int64)
    nodes[0] = Node.words(size=7, next=nodes[1].ctypes.data)
    assert run(target, trace, nodes) == -2
    assert nodes[1].tolist() == [0xFFFE_0007, 0, 0, 0, 8, nodes.ctypes.data]


def test_atomics_return_what_was_there(any_target):
    def trace(word, found):
        word.atomic_store(5)
        found.word(0).store(word.atomic_add(2))
        found.word(1).store(word.exchange(10))
        found.word(2).store(word.compare_exchange(9, 20))
        found.word(3).store(word.compare_exchange(10, 30))
        return word.atomic_load()

    found = np.zeros(4, np.int64)
    assert run(any_target, trace, np.int64([0]), found) == 30
    assert found.tolist() == [5, 7, 0, 1]


def test_a_load_after_a_store_is_not_shared_with_one_before(target):
    def trace(word):
        word.store(word.load() + 1)
        return word.load()

    assert run(target, trace, np.int64([1])) == 2


def test_stack_memory_is_aligned_and_distinct(target):
    def trace(nbytes):
        fixed, sized = jit.stack(24), jit.stack(nbytes)
        fixed.store(100)
        sized.store(200)
        return fixed.load() + (fixed.address | sized.address) % 64

    assert run(target, trace, 40) == 100


def test_null_can_be_prefetched_and_chosen(target):
    def trace(word, wanted):
        jit.NULL.prefetch()
        return jit.select(word.if_else(wanted != 0, jit.NULL).is_null, 1, 0)

    assert [run(target, trace, np.int64([0]), wanted) for wanted in (0, 1)] == [1, 0]


class Problem(NamedTuple):
    rows: jit.Int
    depth: jit.Int
    source: jit.View


TEMPLATE = Problem(RUNTIME, 3, jit.View(jit.ADDRESS, f32, (RUNTIME, 4)))


def test_only_the_run_time_leaves_of_a_template_travel():
    filled = Problem(10, 3, jit.View(4096, f32, (80, 4)))
    assert list(jit.runtime_leaves(TEMPLATE, filled)) == [10, 4096, 80]


def test_a_callee_fetches_what_its_caller_stashed(target):
    def callee(words):
        problem = jit.fetch(TEMPLATE, words)
        assert jit.is_constant(problem.depth, 3) and problem.source.is_contiguous
        return problem.source.at(problem.rows, problem.depth).load().cast(problem.rows.dtype)

    def trace(array, rows):
        words = jit.stash(TEMPLATE, Problem(rows, 3, jit.View(array, f32, (20, 4))))
        return jit.call(jit.function("callee", jit.Pointer)(callee), words)

    assert run(target, trace, np.arange(20, dtype=np.float32), 2) == 13


@pytest.mark.parametrize(("wide", "narrow"), [(s32, u8), (s32, s16), (s16, u8), (s64, s32), (s64, u8)])
def test_a_narrowed_store_of_a_known_count_leaves_its_neighbours(target, wide, narrow):
    cases = [(lanes, count) for lanes in (4, 8, 16, 32) for count in (1, 2, lanes // 2 + 1, lanes - 1)]
    source, rows = np.arange(1, 33, dtype=wide.numpy), np.full((len(cases), 40), 99, narrow.numpy)

    def trace(values, output):
        for row, (lanes, count) in enumerate(cases):
            for _ in jit.loop(1):  # a block of its own, so that the cases share no instruction
                view = jit.View(output + row * rows.strides[0], narrow, (narrow.itemsize,))
                view.store(values.load(wide, lanes).cast(narrow), count)

    run(target, trace, source, rows)
    assert rows.tolist() == [[*range(1, count + 1), *[99] * (40 - count)] for _, count in cases]
