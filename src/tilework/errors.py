"""The three ways in which a call can fail."""


class InvalidArguments(ValueError):
    """The request makes no sense: shapes, types or buffers contradict each other."""


class Unimplemented(NotImplementedError):
    """The request is valid, but no implementation on this engine accepts it."""


class OutOfMemory(MemoryError):
    """An output or a scratchpad could not be allocated."""
