import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    # Given a handler, as by pytest, PyTorch's structured log prints each graph and each guard's stack.
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
    torch.manual_seed(0)
    torch.compiler.reset()
