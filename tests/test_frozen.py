import dataclasses
import pickle

import pytest

from tilework.frozen import frozen


@frozen
class Tile:
    rows: int
    columns: int = 4


@frozen
class Masked(Tile):
    lanes: int = 0


@frozen
class Other(Tile):
    pass


def test_it_is_a_value():
    tile = Masked(1, lanes=3)
    assert repr(tile) == "Masked(rows=1, columns=4, lanes=3)"
    assert len({tile, Masked(1, 4, 3), pickle.loads(pickle.dumps(tile))}) == 1
    assert dataclasses.replace(tile, columns=2) == Masked(1, 2, 3) != tile
    assert Other(1) != Tile(1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        tile.rows = 2


@pytest.mark.parametrize(
    ("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"rows": 1}), ((1,), {"x": 1})]
)
def test_arguments_must_fit_the_fields(values, named):
    with pytest.raises(TypeError, match="Tile takes rows, columns"):
        Tile(*values, **named)
