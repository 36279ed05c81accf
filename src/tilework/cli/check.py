"""`tilework check`: runs each case's primitive once and compares it with the reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from rich.console import Console
from rich.text import Text

from tilework.cli.cases import Case
from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.ours import primitive_call
from tilework.cli.operand import Operands
from tilework.cli.outcome import Failure, attempt, footprint, require_memory
from tilework.cli.problem import Problem
from tilework.cli.verify import Tolerance, verify

MakeCall = Callable[[Problem, Operands], Call]


def check(cases: Sequence[Case], console: Console, make_call: MakeCall = primitive_call) -> bool:
    """Print a line for each case and a count of each status; true if nothing failed."""
    counts = Counter[str](passed=0)
    succeeded = True
    status: str
    for case in cases:
        outcome = attempt(partial(_check, case.problem, make_call))
        if isinstance(outcome, Failure):
            status, note, colour = *outcome, "red" if outcome.is_fatal else "yellow"
            succeeded &= not outcome.is_fatal
        else:
            status, note, colour = "passed", outcome, "green"
        counts[status] += 1
        console.print(Text.assemble((f"{status:7}", colour), f" {case}  ", (note, "dim")), soft_wrap=True)
    console.print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return succeeded


def _check(problem: Problem, make_call: MakeCall) -> str:
    require_memory(footprint(problem))
    operands = problem.operands()
    call = make_call(problem, operands)
    verify(problem, operands, call.once, Tolerance.strict(problem))
    return call.implementation
