"""Holding an imported module against PyTorch itself: outputs, gradients, running statistics and the way back."""

import copy
import warnings
from unittest import mock

import numpy as np
import torch

import gocunets_py as gn
from gocunets_py.torch import importing

RARE = 1e-9  # a rate at which dropout and stochastic depth are in the graph, but drop nothing


def prepared(module):
    """With no weight or statistic left at a value that would hide a mistake, such as a norm's scale of zero."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                positive = tensor.flatten()[0] > 0 or (key.endswith("weight") and tensor.ndim == 1)
                noise = torch.rand(tensor.shape, generator=generator)
                tensor.copy_(0.5 + noise if positive else (noise - 0.5) * 0.2)
    for each in module.modules():
        for name in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout"):
            if isinstance(rate := getattr(each, name, None), float) and 0 < rate < 1:
                setattr(each, name, RARE)
    return module


def flat(result):
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [y for part in result for y in flat(part)]
    return [] if result is None else [result]


def batch_like(examples, batch, seed):
    """Integers are drawn from the example's own."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn((batch, *x.shape[1:]), generator=generator)
        if x.is_floating_point()
        else x.flatten()[torch.randint(x.numel(), (batch, *x.shape[1:]), generator=generator)]
        for x in examples
    ]


def typed(tensors, dtype):
    return [x.to(dtype, copy=True) if x.is_floating_point() else x for x in tensors]


def by_pytorch(module, unseen, batch, dtype):
    """Evaluation, then one training pass of a copy. The upstream gradient is each output's cosine of its positions."""
    twin = copy.deepcopy(module).to(dtype)
    modes = {each: each.training or not module.training for each in twin.modules()}
    with torch.no_grad():
        found = {f"output {i}": y for i, y in enumerate(flat(twin.eval()(*typed(unseen, dtype))))}
    twin.train()
    for each, mode in modes.items():
        each.training = each.training and mode
    ys = flat(twin(*typed(batch, dtype)))[: len(found)]
    sum((y * torch.from_numpy(upstream(y.shape))).sum() for y in ys if y.is_floating_point()).backward()
    found |= {f"training output {i}": y for i, y in enumerate(ys)}
    for key, x in twin.named_parameters():
        found[f"gradient {key}"] = torch.zeros_like(x) if x.grad is None else x.grad
    found |= {f"state {key}": x for key, x in listed(twin).items()}
    return {name: x.detach().double().numpy() for name, x in found.items()}


def upstream(shape):
    return np.cos(np.arange(np.prod(shape, dtype=int)) * 1.7).reshape(shape)


def listed(module):
    return {key: x for key, x in module.state_dict().items() if not key.endswith("num_batches_tracked")}


def by_us(net, unseen, batch, dtype):
    def given(tensors):
        volumes = [gn.Volume.from_numpy(net.handler, x.numpy()) for x in typed(tensors, dtype)]
        return volumes if len(volumes) > 1 else volumes[0]

    found = {f"output {i}": y.to_numpy() for i, y in enumerate(flat(net.forward(given(unseen), training=False)))}
    ys = flat(net.forward(given(batch)))
    found |= {f"training output {i}": y.to_numpy() for i, y in enumerate(ys)}
    slopes = [gn.Volume.from_numpy(net.handler, upstream(y.shape).astype(y.dtype)) for y in ys]
    net.backward(slopes if len(slopes) > 1 else slopes[0])
    found |= {f"gradient {key}": x.grad.to_numpy() for key, x in net.parameters().items()}
    return found | {f"state {key}": x for key, x in net.state_dict().items()}


def differences(module, *examples, handler, dtype=torch.float64, batch=3):
    """What differs from PyTorch in float64, at other batches than the example's. An empty list is a match.

    An array may be off by 1e-4 of its largest entry, or by 1e-6 of the largest of its kind, which is for gradients that
    are zero but for rounding. In float32 it may also be off by ten times as much as PyTorch's own float32 is.
    """
    before = copy.deepcopy(module.state_dict())
    # Weights are float32 in any network. Arithmetic on them alone, as in weight standardisation, must not round here.
    weights = mock.patch.object(importing, "FLOAT32", np.dtype(str(dtype).removeprefix("torch.")))
    with weights, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* only in training mode")
        net = gn.torch.load(module, *examples, handler=handler)
    wrong = [f"load changed {key}" for key, x in module.state_dict().items() if not torch.equal(x, before[key])]
    data = batch_like(examples, 1, 1), batch_like(examples, batch, 2)
    expected, found = by_pytorch(module, *data, torch.float64), by_us(net, *data, dtype)
    rounded = expected if dtype == torch.float64 else by_pytorch(module, *data, dtype)
    if set(expected) != set(found):
        return [f"only one side has {name}" for name in sorted(set(expected) ^ set(found))]
    largest = {}
    for name, x in expected.items():
        largest[name.split()[0]] = max(largest.get(name.split()[0], 0), np.abs(x).max(initial=0))
    for name, x in expected.items():
        floor = 1e-6 * largest["gradient"] if name.startswith("gradient") else 1e-7
        allowed = max(1e-4 * np.abs(x).max(initial=0), floor, 10 * np.abs(rounded[name] - x).max(initial=0))
        if found[name].shape != x.shape:
            wrong.append(f"{name} is {found[name].shape}, not {x.shape}")
        elif not (error := np.abs(found[name] - x).max(initial=0)) <= allowed:
            wrong.append(f"{name} is off by {error:.2g}, where {allowed:.2g} is allowed")

    blank = copy.deepcopy(module)
    for x in listed(blank).values():
        x.zero_()
    gn.torch.store(net, blank)
    stored = {key: x.numpy() for key, x in listed(blank).items()}
    lost = [key for key, x in stored.items() if not np.array_equal(x, found[f"state {key}"].astype(x.dtype))]
    return wrong + [f"store lost {key}" for key in lost]
