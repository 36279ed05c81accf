import pickle

import numpy as np
import pytest
import torch
from guard import guarded
from ml_dtypes import bfloat16
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import tilework as tw


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_lstm_on_every_target(target):
    model, x = nn.LSTM(5, 19, 2, bidirectional=True), torch.randn(4, 7, 5)
    state = tuple(torch.randn(2, 4, 7, 19))
    assert_close(tw.lstm(x, model.all_weights, state, bidirectional=True), model(x, state))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_with_packed_weights():
    model, x = nn.LSTM(5, 19, proj_size=6, bias=False, batch_first=True), torch.randn(3, 4, 5)
    packed = pickle.loads(pickle.dumps(tw.pack_rnn(model.all_weights)))
    assert_close(tw.lstm(x, packed, batch_first=True), model(x))
    assert_close(tw.lstm(x[0], packed), model(x[0]))
    assert_close([*map(torch.from_numpy, packed.unpack()[0])], [w.data for w in model.all_weights[0]])


def test_sequences_end_at_their_lengths_and_their_padding_is_not_read():
    model, x, lengths = nn.GRU(5, 19, bidirectional=True), torch.randn(6, 20, 5), [6, 1, 4, *[2] * 17]
    y, h = model(pack_padded_sequence(x, lengths, enforce_sorted=False))
    x[2:, 3:] = torch.nan
    found = tw.gru(x, model.all_weights, bidirectional=True, lengths=lengths)
    assert_close(found, (pad_packed_sequence(y)[0], h))
    with pytest.raises(tw.InvalidArguments, match="a length must be from 0 to the number of steps, got 7"):
        tw.gru(x, model.all_weights, bidirectional=True, lengths=[7] * 20)


def test_bf16_with_odd_sizes_reads_nothing_beyond_its_arrays():
    model, x = nn.RNN(5, 19, nonlinearity="relu").bfloat16(), torch.randn(3, 2, 5).bfloat16()

    def array(tensor):
        return guarded(tensor.float().numpy().astype(bfloat16))

    y, _ = tw.rnn(array(x), [[*map(array, model.all_weights[0])]], nonlinearity="relu")
    assert_close(torch.from_numpy(y.astype(np.float32)), model.float()(x.float())[0], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("steps", "batch"), [(30, 1), (3, 50)])
def test_bits_depend_neither_on_the_threads_nor_on_the_other_sequences(steps, batch):
    model, x, threads = nn.LSTM(5, 275), torch.randn(steps, batch, 5), tw.get_num_threads()
    packed, results = tw.pack_rnn(model.all_weights), []
    try:
        for count in (1, 2, 5):
            tw.set_num_threads(count)
            results.append(tw.lstm(x, packed)[0])
    finally:
        tw.set_num_threads(threads)
    assert_close(results[0], model(x)[0])
    assert all(torch.equal(results[0], each) for each in results)
    assert torch.equal(results[0][:, -1], tw.lstm(x[:, -1], packed)[0])


def test_in_a_fused_function():
    model, x, h = nn.GRU(5, 19, batch_first=True), torch.randn(3, 4, 5), torch.randn(1, 3, 19)
    weights = model.all_weights
    fused = tw.fuse(lambda x, h: tw.gru(x * 2, weights, h, batch_first=True))
    assert_close(fused(x, h), model(x * 2, h))
    assert_close(fused(x[0], h[:, 0]), model(x[0] * 2, h[:, 0]))


def test_no_steps_leave_the_state_and_no_sequences_give_nothing():
    weights, state = nn.LSTM(5, 19).all_weights, tuple(torch.randn(2, 1, 3, 19))
    assert_close(tw.lstm(torch.empty(0, 3, 5), weights, state), (torch.empty(0, 3, 19), state))
    assert tw.lstm(torch.empty(4, 0, 5), weights)[0].shape == (4, 0, 19)


def test_mistakes_are_named():
    weights, x = nn.GRU(5, 6).all_weights, torch.randn(4, 3, 5)
    for message, call in {
        "weights must come from pack_rnn": lambda: tw.gru(x, weights[0]),
        r"lstm: weight_ih of weights\[0\] must have the shape \(24, 5\), .* got \(18, 5\)": lambda: tw.lstm(
            x, weights
        ),
        r"shape \(18, 4\), for 3 gates of 6 units over 4 channels": lambda: tw.gru(x[..., :4], weights),
        r"weights\[1\] must have the shape \(18, 6\)": lambda: tw.gru(x, weights * 2),
        "pack_rnn: the type must be f32, bf16 or f16, got s8": lambda: tw.pack_rnn(weights, "s8"),
        r"h must have the shape \(1, 3, 6\), got \(3, 6\)": lambda: tw.gru(x, weights, torch.zeros(3, 6)),
        "two directions need an even number": lambda: tw.gru(x, weights, bidirectional=True),
        "lengths must be integers": lambda: tw.gru(x, weights, lengths=[1.5] * 3),
        "state must be a pair": lambda: tw.lstm(x, weights, x),
        "nonlinearity must be": lambda: tw.rnn(x, weights, nonlinearity="gelu"),
    }.items():
        with pytest.raises(tw.InvalidArguments, match=message):
            call()
