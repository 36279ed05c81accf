import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from cpu.memories import describe
from ops.samples import integers, nans, wide
from runtime.fresh import run_python

import tilework as tw


def test_concurrent_callers_share_functions_bindings_and_the_compiler(rng, set_threads):
    set_threads(3)
    w, callers = integers(rng, (300, 130)), 6
    rows = [tw.MemoryDesc((tw.RUNTIME, size), "f32") for size in w.shape]
    run = (
        tw.primitives.Matmul(rows[0], describe(w), rows[1], attr=tw.Attr([lambda v: 7 - v]))
        .create()
        .bind(weights=w)
    )
    start = threading.Barrier(callers)

    def call(seed):
        own = np.random.default_rng(seed)
        start.wait()
        for m in own.choice([1, 5, 64, 200], 40):
            x = integers(own, (m, 300))
            expected = wide(x) @ wide(w)
            assert (run(src=x, dst=nans(expected.shape)) == 7 - expected).all()
            assert (tw.linear(x, w.T, epilogue=lambda v: seed - v) == seed - expected).all()
            tw.set_num_threads(own.integers(1, 5))

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, range(callers)))


@pytest.mark.parametrize("count", [0, -1, 1.5, None, 100_000])
def test_a_bad_count_changes_nothing(set_threads, count):
    set_threads(3)
    with pytest.raises(tw.InvalidArguments, match=f"number of threads .*{count}"):
        set_threads(count)
    assert tw.get_num_threads() == 3


def test_threadpoolctl_sees_and_limits_the_pool(set_threads):
    set_threads(3)
    (pool,) = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "tilework")
    assert (pool["num_threads"], pool["version"]) == (3, tw.__version__)
    with threadpoolctl.threadpool_limits(1):
        assert tw.get_num_threads() == 1
    assert tw.get_num_threads() == 3


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({"OMP_NUM_THREADS": "5,2"}, "5"), ({"OMP_NUM_THREADS": "5", "TILEWORK_NUM_THREADS": "3"}, "3")],
)
def test_the_environment_sets_the_count(tmp_path, environment, expected):
    assert run_python(tmp_path, "print(tw.get_num_threads())", **environment).stdout.strip() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_our_own_workers_start_once_and_wake_from_sleep(tmp_path):
    script = """
        import os, time

        def threads():
            return len(os.listdir("/proc/self/task"))

        before, a = threads(), np.random.default_rng(0).standard_normal((500, 500), np.float32)
        alone = tw.matmul(a, a)
        assert threads() == before
        for count in (2, 7, 3, 7, 1, 7):
            tw.set_num_threads(count)
            assert all((tw.matmul(a, a) == alone).all() for _ in range(10))
            time.sleep(0.02)
        assert threads() == before + 6
    """
    run_python(tmp_path, script, TILEWORK_NUM_THREADS="1")


def test_fork_and_spawn(tmp_path):
    script = """
        import multiprocessing

        if __name__ == "__main__":
            multiply()
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(multiply)
                    assert (pool.apply(tw.linear, (A, tw.pack(B.T))) == EXPECTED).all()
                multiply()
    """
    run_python(tmp_path, script, TILEWORK_NUM_THREADS="3")


def test_fork_while_other_threads_multiply_and_compile(tmp_path):
    script = """
        import os, signal, threading, time

        def compile_more():
            for name in ("relu", "gelu", "tanh", "silu", "elu", "mish", "relu6", "sigmoid", "softplus"):
                tw.linear(A, B, activation=name)

        def keep_multiplying():
            while compiler.is_alive():
                multiply()

        compiler, worker = threading.Thread(target=compile_more), threading.Thread(target=keep_multiplying)
        compiler.start(), worker.start()
        for rows in range(1, 9):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                right = multiply() and (tw.linear(A[:rows], B.T, epilogue=abs) == abs(EXPECTED[:rows])).all()
                os._exit(0 if right else 1)
            assert os.waitpid(child, 0)[1] == 0
            time.sleep(0.002)
        compiler.join(), worker.join()
    """
    finished = run_python(
        tmp_path, script, TILEWORK_NUM_THREADS="3", TILEWORK_CACHE_DIR=str(tmp_path / "cold")
    )
    assert "Traceback" not in finished.stderr


def test_fork_while_another_thread_loads_a_module_on_first_use(tmp_path):
    script = """
        import os, signal, sys, threading
        loading, forked = threading.Event(), threading.Event()

        def stall(event, arguments):
            if event == "import" and arguments[0] == "tilework.cpu.window.kernel" and not loading.is_set():
                loading.set()
                forked.wait()

        def pool():
            return (tw.max_pool(A[None, None], 1) == A).all()

        sys.addaudithook(stall)
        (thread := threading.Thread(target=pool)).start()
        assert loading.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(not pool())
        forked.set(), thread.join()
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(tmp_path, script)


def test_exit_is_clean_with_results_alive_and_work_in_flight(tmp_path):
    script = """
        import atexit, threading

        def keep_multiplying():
            while multiply():
                started.set()

        started, result, packed = threading.Event(), tw.matmul(A, B), tw.pack(B)
        threading.Thread(target=keep_multiplying, daemon=True).start()
        started.wait()
        atexit.register(lambda: print(multiply()))
    """
    finished = run_python(tmp_path, script, TILEWORK_NUM_THREADS="3")
    assert (finished.stdout, finished.stderr) == ("True\n", "")


def test_a_data_loader_worker_may_be_the_first_to_import_us():
    pytest.importorskip("torch")
    script = """if True:
        import os, signal, torch

        torch.set_num_threads(2)
        a = torch.ones(500, 500)
        a.exp()  # starts the team that the child will lack
        if (child := os.fork()) == 0:
            signal.alarm(20)
            torch.set_num_threads(1)
            import tilework as tw

            tw.set_num_threads(2)
            os._exit(0 if (tw.matmul(a, a) == 500).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True)
