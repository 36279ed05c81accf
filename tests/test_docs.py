"""Runs the Python examples of the README and the manual."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def program(page):
    """The page's examples as one script, in which every line keeps its number."""
    text, script = page.read_text(encoding="utf-8"), ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if program(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """Each page has a process of its own, since examples change settings."""
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program(page), encoding="utf-8")
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    finished = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=os.environ | loopback, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
