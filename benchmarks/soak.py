"""Does memory stay flat? Eight threads call with ever new shapes while the process forks.

    python benchmarks/soak.py [MINUTES]

Every result is checked. It prints resident memory twenty times, and reads it from Linux's /proc.
"""

import itertools
import os
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tilework as tw

THREADS, REPORTS = 8, 20
WEIGHTS = np.ones((96, 64), np.float32)
PACKED, CODES, FILTER = tw.pack(WEIGHTS), tw.quantize(WEIGHTS, "int8"), tw.pack(np.ones((16, 16, 3, 3), "f"))


@tw.fuse
def block(x):
    return tw.softmax(tw.linear(x, PACKED) + 1).sum(-1)


def one_call(rng):
    def ones(*shape):
        return np.ones(shape, np.float32)

    a, b, c = (rng.randint(1, 300) for _ in range(3))
    call, expected = rng.choice(
        [
            (lambda: tw.matmul(ones(a, b), ones(b, c)), b),
            (lambda: tw.linear(ones(a, b % 5 + 1, 64), PACKED, epilogue=lambda v: v + c), 64 + c),
            (lambda: tw.linear(ones(a + b, 64), CODES), 64),
            (lambda: tw.linear(ones(a, 64), tw.pack(ones(b, 64))), 64),
            (lambda: tw.attention(ones(1, 4, a, 32), ones(1, 2, b, 32), ones(1, 2, b, 32)), 1),
            (lambda: tw.conv(ones(1, 16, a % 50 + 3, b % 50 + 3), FILTER), 144),
            (lambda: tw.max_pool(ones(1, 8, a + 1, b + 1), 2), 1),
            (lambda: tw.softmax(ones(a, b)), 1 / b),
            (lambda: tw.reorder(ones(a, b).T, out_dtype="f16"), 1),
            (lambda: block(ones(a % 7 + 1, b, 64)), 1),
        ]
    )
    np.testing.assert_allclose(call(), expected, rtol=1e-4)


def call_until(deadline, seed):
    rng, calls = random.Random(seed), 0
    while time.monotonic() < deadline:
        one_call(rng)
        calls += 1
    return calls


def fork_and_call(seed):
    with warnings.catch_warnings(action="ignore"):  # Python warns of forking beside threads
        child = os.fork()
    if not child:
        status = 1
        try:
            one_call(random.Random(seed))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0, "a child failed"


def main(minutes=20.0):
    start, seconds, forks = time.monotonic(), 60 * minutes, itertools.count()
    with ThreadPoolExecutor(THREADS) as pool:
        workers = [pool.submit(call_until, start + seconds, seed) for seed in range(THREADS)]
        for report in range(1, REPORTS + 1):
            while (left := start + seconds * report / REPORTS - time.monotonic()) > 0:
                fork_and_call(next(forks))
                time.sleep(min(left, 1))
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(
                f"{time.monotonic() - start:6.0f} s {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:7.1f} MB",
                flush=True,
            )
    print(f"{sum(worker.result() for worker in workers):,} calls and {next(forks):,} forks, all right")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
