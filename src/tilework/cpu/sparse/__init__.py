"""C = A B for a sparse A: each stored value adds a multiple of one row of B to one row of C.

A sparse B is the same work on the transposes.
"""
