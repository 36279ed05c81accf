"""`tw.fuse`: array code as one native call."""

from tilework.graph.fusing.decorator import fuse

__all__ = ["fuse"]
