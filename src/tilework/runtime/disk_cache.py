"""Machine code kept between processes.

What is read here gets executed, so an entry counts only if its checksum holds and nobody else could
have written it. A cache that is damaged or cannot be written only costs a recompile.
"""

import functools
import hashlib
import itertools
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from tilework import jit

MAX_BYTES = 256 << 20
GENERATORS = ("layout", "expr", "jit", "runtime", "specs", "cpu", "ukernel")  # no other package traces code
_WRITES_BETWEEN_TRIMS = 256
_SUFFIX = ".tilework-kernel"
_CHECKSUM_BYTES = 32
_UNREACHABLE = (OSError, RuntimeError)  # the second is for a user who has no home directory

_writes = itertools.count()


def directory() -> Path:
    return Path(os.environ.get("TILEWORK_CACHE_DIR") or platformdirs.user_cache_dir("tilework")).expanduser()


def _sources(folder: Path | str) -> Iterator[str]:
    """As `rglob`, which would take longer than reading the files."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


@functools.cache
def _generator() -> str:
    """A digest of all that turns a kernel's description into code."""
    host = sys.version, jit.LLVM_VERSION, jit.HOST_TRIPLE, jit.cache_sizes()
    digest = hashlib.sha256(repr(host).encode())
    for layer in GENERATORS:
        for source in _sources(Path(__file__).parents[1] / layer):
            with open(source, "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def _path(key: str) -> Path:
    return directory() / (hashlib.sha256((_generator() + key).encode()).hexdigest()[:40] + _SUFFIX)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # on Windows, access lists keep a user's own folders private
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    with suppress(*_UNREACHABLE), (path := _path(key)).open("rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(path, code):
                return code
    return None


def write(key: str, code: bytes) -> None:
    with suppress(*_UNREACHABLE):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
            _trim(MAX_BYTES)
        # A draft has the entries' suffix, so that one left by a killed process is trimmed with them.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", path.parent)
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(draft, path)


def _entries() -> list[tuple[float, int, Path]]:
    """The age, size and place of each entry, newest first."""
    found = []
    for path in directory().glob("*" + _SUFFIX):
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def _trim(budget: int) -> None:
    for _, size, path in _entries():
        budget -= size
        if budget < 0:
            path.unlink(missing_ok=True)


def usage() -> tuple[int, int]:
    """The number of entries and their bytes."""
    sizes = [size for _, size, _ in _entries()]
    return len(sizes), sum(sizes)


def clear() -> None:
    _trim(-1)
