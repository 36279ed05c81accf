"""What plans need to know of a GPU."""

from typing import NamedTuple

OLDEST = 80  # the first capability with bf16 tensor cores and asynchronous copies


class Target(NamedTuple):
    capability: int  # 90 is sm_90
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most that one program may have

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


H100 = Target(capability=90, processors=132, shared_bytes=227 << 10)
