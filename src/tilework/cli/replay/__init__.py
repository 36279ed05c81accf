"""`tilework replay`: the problems of an `ONEDNN_VERBOSE` log, timed again."""
