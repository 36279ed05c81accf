"""The settings that change plans, and so make the call gates forget their recipes."""

from tilework import jit
from tilework.runtime import gate, log


def set_max_isa(name: str) -> None:
    """Caps the instruction set of all that is planned from now on, as `TILEWORK_MAX_ISA` does."""
    jit.cap_target(str(name))
    gate.forget_recipes()


def set_verbose(topics: str | int) -> None:
    """Chooses what is logged to standard error, as `TILEWORK_VERBOSE` does."""
    log.choose(str(topics))
    gate.forget_recipes()
