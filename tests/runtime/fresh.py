"""Runs scripts in a new interpreter, for what happens once in a process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import numpy as np
import tilework as tw

A, B = np.random.default_rng(0).integers(-4, 5, (2, 192, 192)).astype(np.float32)
EXPECTED = np.einsum("ik,kj->ij", A, B)

def multiply():
    assert (tw.matmul(A, B) == EXPECTED).all()
    return True
"""


def run_python(directory, script, check=True, prelude=PRELUDE, **environment):
    """Runs `script` after the prelude, with none of the user's settings."""
    path = directory / "script.py"
    path.write_text(prelude + textwrap.dedent(script))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "TILEWORK_CACHE_DIR" or not name.startswith(("TILEWORK_", "OMP_"))
    }
    finished = subprocess.run(
        [sys.executable, path], env=inherited | environment, capture_output=True, text=True, timeout=120
    )
    assert not check or finished.returncode == 0, finished.stderr
    return finished
