"""Lets `python -m tilework` stand in for the `tilework` command."""

from tilework.cli import app

app(prog_name="tilework")
