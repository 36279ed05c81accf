"""A `PackedSequence` through an optimised recurrent module, as a padded batch and its lengths."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tilework.torch.aten import recurrent
from tilework.torch.tensors import FLOATS, Tensor


def is_stock(module: Any) -> bool:
    """Whether it is a recurrent module with PyTorch's own forward."""
    forwards = torch.nn.LSTM.forward, torch.nn.GRU.forward, torch.nn.RNN.forward
    return type(module).forward in forwards and "forward" not in vars(module)


def can_pad(module: Any, x: Any) -> bool:
    return isinstance(x, PackedSequence) and not module.training and x.data.dtype in FLOATS


def padded(call: Callable[..., Any], module: Any, x: Any, hx: Any) -> tuple[Any, Any]:
    batch, lengths = pad_packed_sequence(x, module.batch_first)
    y, state = call(batch, hx, lengths=lengths)
    if x.sorted_indices is not None:
        y, lengths = y.index_select(1, x.sorted_indices), lengths[x.sorted_indices]
    return x._replace(data=pack_padded_sequence(y, lengths).data), state


def with_lengths(module: Any, lengths: Tensor, x: Tensor, hx: Any) -> tuple[Tensor, Any]:
    """The outputs are [time, batch, channels], whatever the module's order."""
    is_lstm = module.mode == "LSTM"
    if hx is None:
        h = x.new_zeros(module.get_expected_hidden_size(x, None))
        hx = (h, x.new_zeros(module.get_expected_cell_size(x, None))) if is_lstm else h
    module.check_forward_args(x, hx, None)
    parameters = [getattr(module, name) for name in module._flat_weights_names]
    inputs = [x.transpose(0, 1) if module.batch_first else x, *(hx if is_lstm else [hx]), *parameters]
    y, *state = recurrent.stack(
        module.mode.lower(), module.num_layers, 1 + module.bidirectional, inputs, lengths
    )
    return y, tuple(state) if is_lstm else state[0]
