"""Recurrent layers against PyTorch in float64, on seeded random options and upstream gradients."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

torch = pytest.importorskip("torch")

KINDS = {
    "tanh": (L.RNN, {}, torch.nn.RNN, {}),
    "relu": (L.RNN, {"activation": "relu"}, torch.nn.RNN, {"nonlinearity": "relu"}),
    "lstm": (L.LSTM, {}, torch.nn.LSTM, {}),
    "gru": (L.GRU, {}, torch.nn.GRU, {}),
}


def compare(h, random, kind, shape, hidden, layout="channels_first", **options):
    ours, our_options, theirs, their_options = KINDS[kind]
    layer = ours(hidden, **options, **our_options)
    config, x = layer.config, random.normal(size=shape)
    y = layer.forward(h, gn.Volume.from_numpy(h, x, layout=layout))
    dy = random.normal(size=y.shape)
    dx = layer.backward(h, gn.Volume.from_numpy(h, dy, layout=layout))

    peer = theirs(
        shape[1], hidden, config.layers, bias=config.bias, bidirectional=config.bidirectional, **their_options
    )
    state = {name: torch.tensor(p.value.to_numpy()) for name, p in layer.parameters().items()}
    skipped = [name for name in peer.state_dict() if config.skip_input and name.startswith("weight_ih_l0")]
    assert list(state) == [name for name in peer.state_dict() if name not in skipped]
    identities = torch.eye(hidden).repeat(len(peer.weight_hh_l0) // hidden, 1)
    peer.double().load_state_dict(state | dict.fromkeys(skipped, identities))
    peer_x = torch.tensor(x, requires_grad=True)
    states, final = peer(peer_x.permute(2, 0, 1))
    final = (final[0] if kind == "lstm" else final)[-1 - config.bidirectional :]
    peer_y = torch.cat(list(final), 1) if config.last else states.permute(1, 2, 0)
    peer_y.backward(torch.tensor(dy))

    pairs = {"y": (y, peer_y.detach()), "dx": (dx, peer_x.grad)}
    pairs |= {name: (p.grad, getattr(peer, name).grad) for name, p in layer.parameters().items()}
    for name, (got, want) in pairs.items():
        np.testing.assert_allclose(got.to_numpy(), want.numpy(), 1e-9, 1e-11, err_msg=f"{name} of {layer}", strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_options(handler, kind, seed):
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    batch, features, steps, hidden = random.integers(1, 8, 4).tolist()
    options = dict(zip(["bidirectional", "bias", "skip_input", "last"], (random.random(4) < 0.5).tolist()))
    shape, layout = (batch, hidden if options["skip_input"] else features, steps), ["channels_first", "channels_last"]
    compare(handler, random, kind, shape, hidden, layout[seed % 2], layers=int(random.integers(1, 4)), **options)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_thousand_steps(handler, kind):
    compare(handler, np.random.default_rng(0), kind, (2, 3, 1000), 4, bidirectional=True)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_and_states(handler, kind):
    ours, our_options, theirs, their_options = KINDS[kind]
    random, lengths = np.random.default_rng(0), [2, 5, 1]
    layer = ours(4, layers=2, bidirectional=True, states=True, **our_options)
    arrays = [random.normal(size=shape) for shape in [(3, 2, 5), *[(3, 4, 4)] * (1 + (kind == "lstm"))]]
    ys = layer.forward(handler, [gn.Volume.from_numpy(handler, x) for x in (arrays[0], lengths, *arrays[1:])])
    dys = [random.normal(size=y.shape) for y in ys]
    dx, _, *d_first = layer.backward(handler, [gn.Volume.from_numpy(handler, dy) for dy in dys])

    peer = theirs(2, 4, 2, bidirectional=True, **their_options).double()
    peer.load_state_dict({name: torch.tensor(p.value.to_numpy()) for name, p in layer.parameters().items()})
    x, *first = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    first = [state.transpose(0, 1) for state in first]
    packed = torch.nn.utils.rnn.pack_padded_sequence(x.permute(2, 0, 1), lengths, enforce_sorted=False)
    y, last = peer(packed, tuple(first) if kind == "lstm" else first[0])
    wanted = [torch.nn.utils.rnn.pad_packed_sequence(y)[0].permute(1, 2, 0)]
    wanted += [state.transpose(0, 1) for state in (last if kind == "lstm" else [last])]
    torch.autograd.backward(wanted, [torch.tensor(dy) for dy in dys])

    wanted += [leaf.grad for leaf in (*leaves, *peer.parameters())]
    for got, want in zip([*ys, dx, *d_first, *(p.grad for p in layer.parameters().values())], wanted, strict=True):
        np.testing.assert_allclose(got.to_numpy(), want.detach().numpy(), 1e-9, 1e-11, strict=True)
