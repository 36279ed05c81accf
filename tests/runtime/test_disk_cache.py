import os
import stat
from pathlib import Path

import pytest
from runtime.fresh import run_python

from tilework.runtime import disk_cache


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(directory):
    disk_cache.write("key", b"machine code")
    (path,) = directory.iterdir()
    return path


def test_entries_are_found_by_key_and_are_private(directory, entry):
    assert (disk_cache.read("key"), disk_cache.read("another key")) == (b"machine code", None)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, entry)] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"c0de")),
        lambda path: path.chmod(0o620),
        lambda path: path.chmod(0o602),
    ],
    ids=["empty", "cut short", "altered", "group-writable", "world-writable"],
)
def test_an_entry_that_cannot_be_trusted_is_ignored_and_replaced(entry, damage):
    damage(entry)
    assert disk_cache.read("key") is None
    disk_cache.write("key", b"new code")
    assert disk_cache.read("key") == b"new code"


def test_another_users_entry_is_ignored(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert disk_cache.read("key") is None


def test_an_entry_under_another_keys_name_is_ignored(directory, entry):
    disk_cache.write("another key", b"other code")
    (other,) = set(directory.iterdir()) - {entry}
    other.replace(entry)
    assert disk_cache.read("key") is None


def test_the_size_is_bounded_and_other_files_are_left_alone(directory, entry, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 10_000)
    (directory / "notes.txt").write_text("mine")
    os.utime(entry, (0, 0))
    for index in range(1000):
        disk_cache.write(str(index), bytes(1000))
    assert disk_cache.usage()[0] < 300
    assert disk_cache.read("key") is None
    disk_cache.clear()
    assert disk_cache.usage() == (0, 0)
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def sources(tmp_path, cache):
    script = "multiply(); print(*sorted(tw.runtime.kernels.sources))"
    return run_python(tmp_path, script, TILEWORK_CACHE_DIR=str(cache)).stdout.split()


def test_a_second_process_compiles_nothing_and_a_corrupt_cache_heals(tmp_path, directory):
    assert sources(tmp_path, directory) == ["compiler"]
    for path in directory.iterdir():
        path.write_bytes(path.read_bytes()[:100] + bytes(1000))
    assert sources(tmp_path, directory) == ["compiler"]
    assert sources(tmp_path, directory) == ["disk"]


def test_a_cache_that_cannot_be_written_only_costs_compiling(tmp_path):
    (tmp_path / "file").touch()
    assert sources(tmp_path, tmp_path / "file" / "cache") == ["compiler"]


def test_a_user_without_a_home_only_recompiles(monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE_DIR", "~no-such-user/cache")
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") is None


def test_the_key_covers_every_package_that_traces_code():
    package = Path(disk_cache.__file__).parents[1]
    tracing = {
        p.relative_to(package).parts[0] for p in package.rglob("*.py") if "jit.function(" in p.read_text()
    }
    assert "cpu" in tracing and tracing <= set(disk_cache.GENERATORS)


def test_processes_share_the_cache_while_some_are_killed_mid_write(tmp_path):
    script = """
        import builtins, os, signal
        from tilework.runtime import disk_cache

        def open_and_die(file, mode, **options):
            if mode == "wb":
                os.write(file, b"half an entry")
                os.kill(os.getpid(), signal.SIGKILL)
            return builtins.open(file, mode, **options)

        def start(dies):
            if not (child := os.fork()):
                disk_cache.open = open_and_die if dies else builtins.open
                os._exit(not (tw.relu(A) == np.maximum(A, 0)).all())
            return child

        first = os.waitpid(start(dies=True), 0)[1]
        others = [os.waitpid(child, 0)[1] for child in [start(dies) for dies in (True, False, True, False)]]
        assert first == signal.SIGKILL and others[1] == others[3] == 0 and {*others} <= {0, first}
        assert os.waitpid(start(dies=True), 0)[1] == 0  # with all in the cache, it writes nothing
    """
    run_python(tmp_path, script, TILEWORK_CACHE_DIR=str(tmp_path / "shared"))
    assert any((tmp_path / "shared").glob("draft-*"))
