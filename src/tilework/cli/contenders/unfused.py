"""Post-ops for the peers that take them one at a time, each from its own table of spellings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from tilework.cli.problem import Problem
from tilework.errors import Unimplemented

T = TypeVar("T")


def steps(problem: Problem, table: Mapping[str, T]) -> list[tuple[T, list[str]]]:
    """Each post-op's entry in `table` (by activation or binary name), with the names of its operands."""
    found = []
    for op, names in problem.attributes.chain():
        key = op.name if names else op.activation
        if key is None or key not in table:
            raise Unimplemented(f"no {op.name} post-op")
        found.append((table[key], names))
    return found


def with_post_ops(
    run: partial[Any], problem: Problem, table: Mapping[str, Callable[..., Any]], arrays: Mapping[str, Any]
) -> partial[Any]:
    """`run`, followed by the table's function for each post-op."""
    chain = [(apply, [arrays[name] for name in names]) for apply, names in steps(problem, table)]

    def run_all() -> Any:
        value = run()
        for apply, operands in chain:
            value = apply(value, *operands)
        return value

    return partial(run_all) if chain else run
