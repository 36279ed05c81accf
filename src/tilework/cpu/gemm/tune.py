import os

TUNE = lambda name, default: int(os.environ.get("T_" + name, default))
