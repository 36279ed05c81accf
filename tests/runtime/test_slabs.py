import numpy as np

from tilework.runtime import slabs


def test_pieces_are_zeroed_aligned_and_outlive_their_neighbours():
    sizes = [1, 70_001, 5 << 20, 15 << 20, 15 << 20, 100_000, 37 << 20, 70_000]
    pieces = [slabs.allocate(size) for size in sizes]
    for number, (piece, size) in enumerate(zip(pieces, sizes, strict=True), 1):
        assert piece.shape == (size,) and piece.ctypes.data % 64 == 0 and not piece.any()
        piece.fill(number)
    kept = {number: piece[1:] for number, piece in enumerate(pieces, 1) if number % 2 == 0}
    del pieces, piece
    assert all(np.all(piece == number) for number, piece in kept.items())
