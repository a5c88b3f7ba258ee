"""Losses, optimizers, schedules and whole training steps against PyTorch."""

import functools

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


def compare_loss(h, ours, theirs, y, target):
    value, dy = ours.value_and_grad(h, gn.Volume.from_numpy(h, y), target)
    outputs = torch.tensor(y, requires_grad=True)
    expected = theirs(outputs, torch.tensor(target))
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(dy.to_numpy(), outputs.grad, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("weight", [None, [0.5, 2.0, 0.0, 1.0]])
@pytest.mark.parametrize("targets", ["labels", "ignored", "probabilities"])
def test_cross_entropy(handler, targets, weight, smoothing):
    random = np.random.default_rng(0)
    y, target = random.normal(0, 3, (5, 4, 6)).astype("float32"), random.integers(4, size=(5, 6))
    if targets == "probabilities":
        target = random.dirichlet(np.ones(4), (5, 6)).transpose(0, 2, 1).astype("float32")
    options = {"label_smoothing": smoothing} | ({"ignore_index": 1} if targets == "ignored" else {})
    theirs = nn.CrossEntropyLoss(weight and torch.tensor(weight), **options)
    compare_loss(handler, gn.losses.CrossEntropy(weight=weight, **options), theirs, y, target)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gn.losses.MSE(), nn.MSELoss()),
        (gn.losses.L1(), nn.L1Loss()),
        (gn.losses.Huber(delta=0.7), nn.HuberLoss(delta=0.7)),
        (gn.losses.BinaryCrossEntropy(), nn.BCEWithLogitsLoss()),
    ],
)
def test_other_losses(handler, ours, theirs):
    random = np.random.default_rng(0)
    y, target = random.normal(0, 2, (5, 3)).astype("float32"), random.uniform(size=(5, 3)).astype("float32")
    y[0, 0], y[1, 0] = 0, target[1, 0]  # the kinks
    compare_loss(handler, ours, theirs, y, target)


OPTIMIZERS = {
    "sgd": (
        lambda rate, clip: gn.optimizers.SGD(rate, momentum=0.9, nesterov=True, l2=0.05, clip_norm=clip),
        lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.05),
    ),
    "adam": (
        lambda rate, clip: gn.optimizers.Adam(rate, l2=0.05, clip_norm=clip),
        lambda weights: optim.Adam(weights, 0.1, weight_decay=0.05),
    ),
    "rmsprop": (
        lambda rate, clip: gn.optimizers.RMSprop(
            rate, alpha=0.9, eps=1e-3, momentum=0.5, centered=True, l2=0.05, clip_norm=clip
        ),
        lambda weights: optim.RMSprop(
            weights, 0.1, alpha=0.9, eps=1e-3, momentum=0.5, centered=True, weight_decay=0.05
        ),
    ),
    "adamw": (
        lambda rate, clip: gn.optimizers.AdamW(rate, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2, clip_norm=clip),
        lambda weights: optim.AdamW(weights, 0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2),
    ),
}
SCHEDULES = {
    "constant": (0.1, lambda o: optim.lr_scheduler.ConstantLR(o, 1.0)),
    "one-cycle": (
        gn.schedules.OneCycle(0.1, steps=17),
        lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=17, cycle_momentum=False),
    ),
    "cosine": (
        gn.schedules.Cosine(0.1, steps=17, final=0.01),
        lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 17, 0.01),
    ),
    "step": (gn.schedules.Step(0.1, every=5, factor=0.3), lambda o: optim.lr_scheduler.StepLR(o, 5, 0.3)),
}


@pytest.mark.parametrize(("schedule", "clip"), list(zip(SCHEDULES, [None, 3.0, None, 3.0])))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_schedules(handler, name, schedule, clip):
    random = np.random.default_rng(0)
    starts = [random.normal(size=shape).astype("float32") for shape in [(3, 2), (4,)]]
    ours, theirs = [gn.Parameter(gn.Volume.from_numpy(handler, x)) for x in starts], [*map(torch.tensor, starts)]
    optimizer, peer = OPTIMIZERS[name][0](SCHEDULES[schedule][0], clip), OPTIMIZERS[name][1](theirs)
    peer_schedule = SCHEDULES[schedule][1](peer)
    for _ in range(17):
        for parameter, tensor in zip(ours, theirs):
            tensor.grad = torch.tensor(random.normal(size=tensor.shape), dtype=torch.float32)
            parameter.grad.copy_from(tensor.grad.numpy())
        optimizer.step(ours)
        nn.utils.clip_grad_norm_(theirs, clip or np.inf)
        peer.step()
        peer_schedule.step()
        for parameter, tensor in zip(ours, theirs):
            np.testing.assert_allclose(parameter.value.to_numpy(), tensor, atol=5e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_of_a_convolutional_network(handler, name):
    layers = [L.Conv(8, 3, padding="same", bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2), L.Flatten(), L.Dense(5)]
    net = gn.Network.chain((3, 8, 8), layers, handler=handler)
    peer = nn.Sequential()
    modules = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    for key, module in zip(net.layers, [*modules, nn.Linear(128, 5)]):
        peer.add_module(key, module)
    random = np.random.default_rng(0)
    for tensor in peer.parameters():
        tensor.data = torch.tensor(random.normal(0, 0.2, tensor.shape), dtype=torch.float32)
    net.load_state_dict({key: x.numpy() for key, x in peer.state_dict().items()})
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), OPTIMIZERS[name][0](0.1, 1.0), precision="float32")
    peer_optimizer = OPTIMIZERS[name][1](peer.parameters())
    for _ in range(5):
        x, y = random.normal(size=(32, 3, 8, 8)).astype("float32"), random.integers(5, size=32)
        peer_optimizer.zero_grad()
        loss = nn.functional.cross_entropy(peer(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        peer_optimizer.step()
        assert float(trainer.step(x, y)) == pytest.approx(loss.item(), rel=1e-4)
    for key, x in net.state_dict().items():
        expected = peer.state_dict()[key].numpy()
        assert np.linalg.norm(x - expected) < 1e-3 * np.linalg.norm(expected), key


def test_pos_weight_and_kl_divergence(handler):
    random = np.random.default_rng(0)
    y, target = random.normal(0, 2, (5, 3)).astype("float32"), random.dirichlet(np.ones(3), 5).astype("float32")
    theirs = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0, 1.0, 0.2]))
    compare_loss(handler, gn.losses.BinaryCrossEntropy(pos_weight=[3, 1, 0.2]), theirs, y, target)
    divergence = nn.KLDivLoss(reduction="batchmean")
    compare_loss(handler, gn.losses.KLDivergence(), lambda y, t: divergence(y.log_softmax(1), t), y, target)


def test_focal(handler):
    theirs = functools.partial(pytest.importorskip("torchvision.ops").sigmoid_focal_loss, reduction="mean")
    y, target = np.random.default_rng(0).uniform(size=(2, 5, 3)).astype("float32")
    compare_loss(handler, gn.losses.Focal(alpha=0.25), theirs, 8 * y - 4, target)


@pytest.mark.parametrize(("shape", "adjusted"), [((6, 20), None), ((20, 6), None), ((6, 20), "match_rms_adamw")])
def test_muon(handler, shape, adjusted):
    start, *gradients = np.random.default_rng(0).normal(size=(6, *shape)).astype("float32")
    ours, theirs = gn.Parameter(gn.Volume.from_numpy(handler, start)), torch.tensor(start)
    optimizer, peer = (
        gn.optimizers.Muon(0.1, match_adam=bool(adjusted)),
        optim.Muon([theirs], 0.1, adjust_lr_fn=adjusted),
    )
    for gradient in gradients:
        ours.grad.copy_from(gradient)
        theirs.grad = torch.tensor(gradient)
        optimizer.step([ours])
        peer.step()
    found, expected = ours.value.to_numpy() - start, theirs.numpy() - start
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)  # PyTorch iterates in bfloat16


def test_plateau():
    figures, options = (
        np.cumsum(np.random.default_rng(0).normal(size=60)) + 30,
        {"factor": 0.7, "patience": 2, "cooldown": 1},
    )
    ours, peer = gn.schedules.Plateau(1, final=0.05, threshold=0.01, **options), optim.SGD([torch.zeros(1)], 1)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(peer, min_lr=0.05, threshold=0.01, **options)
    for epoch, figure in enumerate(figures, 1):
        schedule.step(figure)
        assert ours.follow(figures[:epoch]) == pytest.approx(peer.param_groups[0]["lr"])
    assert ours.follow(figures) < 0.3
