"""Compiled steps end on the weights that the same statements give in PyTorch."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

torch = pytest.importorskip("torch")
nn, ops, functional = torch.nn, gn.ops, torch.nn.functional
STEPS = 4


def twins(h, shape, pairs):
    """A network, and PyTorch's in float64 with the same weights."""
    net = gn.Network.chain(shape, [ours for ours, _ in pairs], handler=h)
    module = nn.Sequential(*(theirs for _, theirs in pairs)).double()
    for tensor, array in zip(tensors(module), net.state_dict().values(), strict=True):
        tensor.copy_(torch.from_numpy(array))
    return net, module


def tensors(module):
    return [x for key, x in module.state_dict().items() if not key.endswith("num_batches_tracked")]


def assert_same_weights(net, module):
    for (key, array), tensor in zip(net.state_dict().items(), tensors(module), strict=True):
        np.testing.assert_allclose(array, tensor, rtol=2e-4, atol=2e-5, err_msg=key)


def draws(*shapes):
    random = np.random.default_rng(0)
    return [[random.uniform(size=shape).astype(np.float32) for shape in shapes] for _ in range(STEPS)]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def generators(h):
    return twins(
        h,
        (3, 3, 3),
        [
            (L.ConvTranspose(4, 4, stride=2, padding=1, bias=False), nn.ConvTranspose2d(3, 4, 4, 2, 1, bias=False)),
            (L.BatchNorm(), nn.BatchNorm2d(4)),
            (L.SiLU(), nn.SiLU()),
            (L.Conv(2, 1), nn.Conv2d(4, 2, 1)),
        ],
    )


@pytest.mark.parametrize(
    ("norm", "pool"),
    [
        (lambda: (L.BatchNorm(), nn.BatchNorm2d(4)), lambda: (L.MaxPool(2), nn.MaxPool2d(2))),
        (
            lambda: (L.GroupNorm(2), nn.GroupNorm(2, 4)),
            lambda: (L.AvgPool(3, stride=2, padding=1, count_padding=True), nn.AvgPool2d(3, 2, 1)),
        ),
    ],
    ids=["batch norm and max pool", "group norm and average pool"],
)
def test_a_gradient_penalty_with_two_updates_of_the_critic(handler, norm, pool):
    generator, their_generator = generators(handler)
    conv = L.Conv(4, 3, padding=1, bias=False), nn.Conv2d(2, 4, 3, padding=1, bias=False)
    head = [(L.Flatten(), nn.Flatten()), (L.Dense(1, bias=False), nn.Linear(36, 1, bias=False))]
    critic, their_critic = twins(handler, (2, 6, 6), [conv, norm(), (L.Tanh(), nn.Tanh()), pool(), *head])
    critic_optimizer, generator_optimizer = gn.optimizers.SGD(0.02, momentum=0.5), gn.optimizers.Adam(0.01, eps=1e-3)
    their_critic_optimizer = torch.optim.SGD(their_critic.parameters(), 0.02, momentum=0.5)
    their_generator_optimizer = torch.optim.Adam(their_generator.parameters(), 0.01, eps=1e-3)

    @gn.compile(precision="float32")
    def step(s, reals, code, share):
        for real in reals:
            fake = ops.stop_gradient(s(generator, code))
            between = fake + share * (real - fake)
            slope = s.grad(ops.reduce(s(critic, between), "add"), between)
            penalty = ops.reduce((ops.sqrt(ops.reduce(slope**2, "add", (1, 2, 3))) - 1) ** 2, "avg")
            gap = ops.reduce(s(critic, fake) - s(critic, real), "avg")
            s.update(critic_optimizer, s.grad(gap + 2 * penalty, critic))
        s.update(generator_optimizer, s.grad(ops.reduce(s(critic, s(generator, code)) ** 2, "avg"), generator))
        return penalty

    for arrays in draws((2, 5, 2, 6, 6), (5, 3, 3, 3), (5, 1, 1, 1)):
        reals, code, share = (torch.from_numpy(array).double() for array in arrays)
        for real in reals:
            fake = their_generator(code).detach()
            between = (fake + share * (real - fake)).requires_grad_()
            (slope,) = torch.autograd.grad(their_critic(between).sum(), between, create_graph=True)
            penalty = ((slope.flatten(1).norm(dim=1) - 1) ** 2).mean()
            descend(their_critic_optimizer, (their_critic(fake) - their_critic(real)).mean() + 2 * penalty)
        descend(their_generator_optimizer, (their_critic(their_generator(code)) ** 2).mean())
        assert float(step(*arrays)) == pytest.approx(penalty.item(), rel=1e-3)
    assert_same_weights(critic, their_critic)
    assert_same_weights(generator, their_generator)


def test_two_networks_under_one_optimizer_with_a_teacher(handler):
    (decoder, their_decoder), (teacher, their_teacher) = generators(handler), generators(handler)
    encoder, their_encoder = twins(handler, (2, 6, 6), [(L.Conv(3, 2, stride=2), nn.Conv2d(2, 3, 2, 2))])
    optimizer, parameters = (
        gn.optimizers.AdamW(0.01, eps=1e-3, clip_norm=0.5),
        [*their_encoder.parameters(), *their_decoder.parameters()],
    )
    their_optimizer = torch.optim.AdamW(parameters, 0.01, eps=1e-3)
    their_teacher.eval()

    @gn.compile(precision="float32")
    def step(s, x, factor):
        y = s(decoder, code := s(encoder, x))
        loss = s(gn.losses.BinaryCrossEntropy(), y, x) + factor * s(
            gn.losses.MSE(), y, s(teacher, code, training=False)
        )
        s.update(optimizer, s.grad(loss, [encoder, decoder]))

    for factor, (array,) in enumerate(draws((5, 2, 6, 6))):
        step(array, float(factor))
        y = their_decoder(code := their_encoder(x := torch.from_numpy(array).double()))
        their_optimizer.zero_grad()
        (
            functional.binary_cross_entropy_with_logits(y, x) + factor * functional.mse_loss(y, their_teacher(code))
        ).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        their_optimizer.step()
    for net, module in [(encoder, their_encoder), (decoder, their_decoder), (teacher, their_teacher)]:
        assert_same_weights(net, module)
