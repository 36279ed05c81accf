"""The `tilework` command: what this machine offers, whether results are right, and how fast they come."""

from tilework.cli.commands import app

__all__ = ["app"]
