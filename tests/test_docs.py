"""Runs the examples of the README and the manual."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilework.cli import app, commands

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)

COMMAND = re.compile(r"^tilework ((?:check|bench) .*)", re.MULTILINE)
NOT_AT_HAND = re.compile(r"--batch=|--case=|--engine=gpu|hf:|\.onnx|PROBLEM")
HUB_NAME = "HuggingFaceTB/SmolLM2-135M"


def program(page):
    """The page's examples as one script, in which every line keeps its number."""
    text, script = page.read_text(encoding="utf-8"), ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


def save_stand_in(folder):
    """transformers prefers a folder to the Hub's model of the same name, so nothing is downloaded."""
    import tiny
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "matrix": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tiny.hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tiny.llama().save_pretrained(folder)


MANUAL = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
PAGES = [page for page in MANUAL if program(page)]
COMMANDS = [
    line
    for page in MANUAL
    for line in COMMAND.findall(page.read_text("utf-8"))
    if not NOT_AT_HAND.search(line)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """Each page has a process of its own, since examples change settings."""
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program(page), encoding="utf-8")
    if HUB_NAME in program(page):
        save_stand_in(tmp_path / HUB_NAME)
    local = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=os.environ | local, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_run(line, monkeypatch):
    """`bench` goes as far as the timing, which takes too long for a test."""
    planned = []

    def measure(cases, *_):
        planned.extend(cases)
        sys.exit()

    monkeypatch.setattr(commands, "measure", measure)
    result = CliRunner().invoke(app, [*line.split(), *["--peers=none"] * line.startswith("bench")])
    assert result.exit_code == 0, result.output
    assert planned or "passed" in result.output
