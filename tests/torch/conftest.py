import pytest
import torch

from tilework.torch import backend


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    backend.graphs.clear()  # those of earlier tests live until they are collected, and `report` may list them
