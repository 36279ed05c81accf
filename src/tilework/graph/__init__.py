"""The graph compiler: whole models as one native call."""
