"""A contender's process as the parent sees it: stopped, except while it answers a request.

Idle thread pools spin, so a contender left running would take cores from the one being timed.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from tilework.cli.bench.cores import cores_for
from tilework.cli.bench.worker import Worker
from tilework.cli.contenders.contender import Contender
from tilework.cli.outcome import Failure

P = ParamSpec("P")
T = TypeVar("T")

_STDERR = 2


class Process:
    def __init__(self, contender: Contender, threads: int) -> None:
        self.contender, self._threads = contender, threads
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> str | Failure:
        """Launch the process, or replace one that has died; the reply is the library's version."""
        self.close()
        self._connection, theirs = multiprocessing.Pipe()
        variables = os.environ | self.contender.environment(self._threads)
        with theirs:
            program = f"from {Worker.__module__} import serve; serve({theirs.fileno()})"
            if cores := cores_for(self._threads):  # before any import starts a thread
                program = f"import os; os.sched_setaffinity(0, {cores}); {program}"
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env={name: value for name, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # a library's logging must not end up in the JSON
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, which ends its children itself
            )
        return self.ask(Worker.start, self.contender, self._threads)

    @property
    def is_alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def ask(self, method: Callable[Concatenate[Worker, P], T], *args: P.args, **_: P.kwargs) -> T | Failure:
        """Let the process run for as long as `method` takes."""
        assert self._child
        self._child.send_signal(signal.SIGCONT)
        try:
            self._connection.send((method, args))
            reply: T | Failure = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Failure("error", f"its process died: {cause}")
        self._child.send_signal(signal.SIGSTOP)
        with suppress(ChildProcessError):
            os.waitpid(self._child.pid, os.WUNTRACED)  # until every thread has stopped
        return reply

    def close(self) -> None:
        if self._child:
            self._child.kill()  # the one signal that a stopped process obeys
            self._child.wait()
            self._connection.close()
