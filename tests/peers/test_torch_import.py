"""`gn.torch.load` and `gn.torch.store`: what training needs is kept, and what cannot be kept is refused."""

import copy
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.ir.graph import ancestors
from gocunets_py.planner.rewrite import rewrite
from gocunets_py.tracing.context import Sketch
from tests.support.processes import child_environment

torch = pytest.importorskip("torch")

from tests.peers.handwritten import FAMILIES, Module  # noqa: E402
from tests.peers.modules import differences, listed, prepared  # noqa: E402

F, nn = torch.nn.functional, torch.nn
X = torch.zeros(1, 2, 6, 6)


@pytest.fixture(scope="module")
def h():
    return gn.Handler("reference")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def small(**norm):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, **norm), nn.ReLU(inplace=True))
    return prepared(Module(lambda m, x: m.fc(m.body(x).mean((2, 3))), body=body, fc=nn.Linear(4, 3)))


def trained_alike(module, net, steps=3):
    """After the same steps of SGD on both sides, `store` into a copy of the start gives what PyTorch has."""
    x, y, start = normal(steps, 4, 2, 6, 6), np.arange(4) % 3, copy.deepcopy(module)
    ours, theirs = (
        gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1), precision="float32"),
        torch.optim.SGD(module.parameters(), 0.1),
    )
    for batch in x:
        ours.step(batch, y)
        theirs.zero_grad()
        F.cross_entropy(module(torch.from_numpy(batch)), torch.from_numpy(y)).backward()
        theirs.step()
    gn.torch.store(net, start)
    torch.testing.assert_close(listed(start), listed(module), rtol=1e-4, atol=1e-5)
    return start


@pytest.mark.parametrize("name", FAMILIES)
def test_handwritten_families_match(name, h):
    torch.manual_seed(0)
    module, *examples = FAMILIES[name]()
    assert differences(prepared(module), *examples, handler=h) == []


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_a_sample_of_the_libraries_matches(name):
    pytest.importorskip("torchvision")
    from tests.peers.architectures import verdict

    assert verdict("torchvision", f"{name}:33", "reference", torch.float64) == ("match", "")


def test_the_comparison_sees_a_wrong_gradient(h, monkeypatch):
    from gocunets_py.torch.operators import OPERATORS

    monkeypatch.setitem(OPERATORS, "detach", lambda x: x)
    module = Module(lambda m, x: m.conv(x) * m.conv(x).detach(), conv=nn.Conv2d(2, 2, 1))
    assert [line.split(" is ")[0] for line in differences(module, X, handler=h)] == [
        "gradient conv.weight",
        "gradient conv.bias",
    ]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_it_trains_as_the_module_does_whichever_mode_that_was_in(mode, handler):
    module = small(momentum=0.3).train(mode == "train")
    net = gn.torch.load(module, X, handler=handler)
    assert {each.training for each in module.modules()} == {mode == "train"}
    trained_alike(module.train(), net)


def test_usual_modules_become_built_in_layers_under_their_own_names(h):
    net = gn.torch.load(small(), X.numpy(), handler=h)
    kinds = {name: type(layer) for name, layer in net.layers.items() if name != "input"}
    assert kinds == {"body.0": L.Conv, "body.1": L.BatchNorm, "body.2": L.ReLU, "mean": L.Reduce, "fc": L.Dense}
    assert list(net.state_dict()) == list(listed(small()))


def test_a_norm_that_was_set_to_eval_keeps_its_statistics_but_trains_its_weights(h):
    module = small()
    module.body[1].eval()
    trained_alike(module, gn.torch.load(module, X, handler=h))


def test_parameters_that_need_no_gradient_stay_but_their_norm_still_trains(h, tmp_path):
    module = small()
    module.body[1].requires_grad_(False)
    module.fc.bias.requires_grad_(False)
    gn.torch.load(module, X, handler=h).save(tmp_path / "net")
    trained_alike(module, gn.Network.load(tmp_path / "net", handler=h))


def test_a_cumulative_average_counts_on_from_the_modules_own_count(h):
    module = small(momentum=None)
    module(torch.randn(4, 2, 6, 6))
    net = gn.torch.load(module, X, handler=h)
    assert module.body[1].momentum is None and list(net.state_dict()) == list(listed(module))
    assert trained_alike(module, net).body[1].num_batches_tracked == 4


def unusual():
    def forward(m, x):
        x = m.norm(m.norm(m.b(m.a(x).tanh()) + m.listed[0][:, None, None]) * m.gain + m.offset * m.table)
        if m.training:
            m.seen += len(x)
            m.average.mul_(0.5).add_(x.detach().mean())
        return m.fc(m.instance(x).flatten(1)[:, m.cells] - m.average)

    parts = {"a": nn.Conv2d(2, 2, 1), "b": nn.Conv2d(2, 2, 1), "norm": nn.BatchNorm2d(2), "fc": nn.Linear(3, 3)}
    buffers = {"seen": torch.tensor(0), "average": torch.zeros(()), "cells": torch.tensor([70, 3, 11])}
    instance = nn.InstanceNorm2d(2, track_running_stats=True)
    module = Module(
        forward, **parts, **buffers, instance=instance, gain=nn.Parameter(torch.rand(6)), idle=nn.Linear(2, 2)
    )
    module.b.weight, module.listed, module.offset = module.a.weight, [module.a.bias], torch.randn(6, 6)
    module.register_buffer("table", torch.randn(2, 6, 6), persistent=False)
    return module


def test_tied_unused_and_top_level_weights_and_buffers_keep_their_keys_and_train(handler):
    module = unusual()
    net = gn.torch.load(module, X, handler=handler)
    assert set(net.state_dict()) == set(listed(module)) and set(net.parameters()) == set(
        dict(module.named_parameters())
    )
    assert trained_alike(module, net).seen == 12


def test_a_saved_network_loads_and_predicts_without_pytorch(h, tmp_path):
    module, x = unusual().eval(), normal(5, 2, 6, 6)
    gn.torch.load(module, X, handler=h).save(tmp_path / "net")
    np.savez(tmp_path / "case.npz", x=x, y=module(torch.from_numpy(x)).detach(), keys=sorted(listed(module)))
    code = """import sys; sys.modules["torch"] = None
import numpy as np, gocunets_py as gn
net, case = gn.Network.load("net", handler=gn.Handler("reference")), np.load("case.npz")
np.testing.assert_allclose(net.predict(case["x"]), case["y"], atol=1e-5)
assert sorted(net.state_dict()) == list(case["keys"])"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=child_environment(), check=True)


def test_it_nests_in_another_network_and_exports_to_onnx(h, tmp_path):
    pytest.importorskip("onnx")
    module, x = unusual().eval(), normal(5, 2, 6, 6)
    inner = gn.torch.load(module, X, handler=h)
    inner.name = "inner"
    outer = gn.Network.chain((2, 6, 6), [inner, L.Tanh()])
    assert set(outer.state_dict()) == {f"inner.{key}" for key in listed(module)}
    gn.onnx.save(gn.torch.load(small(), X, handler=h), tmp_path / "net.onnx")
    found = gn.onnx.load(tmp_path / "net.onnx", handler=h).predict(x)
    np.testing.assert_allclose(found, small().eval()(torch.from_numpy(x)).detach(), atol=1e-5)


def stochastic_depth(x, training):
    return x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.75).div_(0.75) if training else x


@pytest.mark.parametrize(
    ("function", "alike"),
    [
        (lambda x, training: F.dropout(x, 0.25, training), ()),
        (lambda x, training: F.dropout2d(x, 0.25, training), (2, 3)),
        (stochastic_depth, (1, 2, 3)),
        (lambda x, training: x / 0.75 * (0.75 + torch.rand(len(x), 1, 1, 1)).floor_() if training else x, (1, 2, 3)),
    ],
)
def test_dropout_and_stochastic_depth_draw_anew_in_training_alone(function, alike, h):
    net, ones = (
        gn.torch.load(Module(lambda m, x: function(x, m.training)).eval(), X, handler=h),
        np.ones((2000, 2, 6, 6), np.float32),
    )
    first, second = (net.forward(gn.Volume.from_numpy(h, ones)).to_numpy() for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.04 and (first != second).any()
    assert [axis for axis in range(4) if not np.ptp(first, axis).any()] == list(alike)
    assert (net.predict(ones[:3]) == 1).all()


@pytest.mark.parametrize(
    ("function", "mean", "deviation"),
    [
        (lambda x: x + 2 * torch.randn_like(x), 0, 2),
        (lambda x: torch.empty_like(x).uniform_(1, 4), 2.5, 0.75**0.5),
        (lambda x: torch.normal(x + 1, 3), 1, 3),
        (lambda x: F.alpha_dropout(torch.randn_like(x), 0.3, True), 0, 1),
    ],
)
def test_random_numbers_have_their_distributions(function, mean, deviation, h):
    y = gn.torch.load(Module(lambda m, x: function(x)), X, handler=h).predict(np.zeros((250, 2, 6, 6), np.float32))
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.08)


def test_several_inputs_fixed_arguments_and_nested_outputs(h):
    module = Module(lambda m, pair, factor: {"sum": pair["a"] + pair["b"], "rest": (None, pair["b"] * factor)})
    net = gn.torch.load(module, {"a": torch.zeros(1, 2), "b": torch.zeros(1, 1)}, 3, handler=h)
    a, b = normal(5, 2), normal(5, 1)
    for found, expected in zip(net.predict([a, b]), [a + b, b * 3], strict=True):
        np.testing.assert_allclose(found, expected)


def test_outputs_that_only_training_has_are_named_and_left_out(h):
    def forward(m, x):
        return (m.side(x), m.main(x)) if m.training else m.main(x)

    module = Module(forward, main=nn.Conv2d(2, 2, 1), side=nn.BatchNorm2d(2))
    with pytest.warns(UserWarning, match=r"gives the outputs \[0\] only in training"):
        net = gn.torch.load(module, X, handler=h)
    y = net.forward(gn.Volume.from_numpy(h, x := normal(3, 2, 6, 6))).to_numpy()
    np.testing.assert_allclose(y, module(torch.from_numpy(x))[1].detach(), atol=1e-6)
    np.testing.assert_allclose(net.state_dict()["side.running_mean"], module.side.running_mean, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Module(lambda m, x: x.view(4, 5, 3)), "with another batch it fails"),
        (Module(lambda m, x: x * 2 if len(x) > 8 else x + 1), "its operations depend on the batch"),
        (Module(lambda m, x: x[: len(x) // 2]), "slice in the module itself depends on the batch"),
        (Module(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(3, 2)), "gru in 'rnn' takes the first axis for time"),
    ],
)
def test_a_graph_that_holds_for_one_batch_alone_says_so(module, reason, h):
    x = normal(4, 5, 3)
    with pytest.warns(UserWarning, match=f"only the example's own batch, since {reason}"):
        net = gn.torch.load(module, x, handler=h)
    np.testing.assert_allclose(net.predict(x), module(torch.from_numpy(x)).detach(), atol=1e-6)
    with pytest.raises(gn.ShapeError):
        net.predict(normal(12, 5, 3))


def pooled(x):
    return x.mean((2, 3), keepdim=True).squeeze()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: x + 1 if x.shape[0] == 1 else x * 2, "it calls add in place of mul"),
        (lambda m, x: x / max(len(x) - 1, 1), "div has other arguments"),
        (lambda m, x: (m.a if x.size(0) > 1 else m.b)(x), "conv2d has other arguments"),
        (lambda m, x: [m.a(x), m.b(x)][x.numel() == 72], "return has other arguments"),
        (lambda m, x: pooled(x).softmax(0), r"softmax gets the shape \(2,\)"),
        (lambda m, x: -x if len(x) == 1 and x.sum() > 0 else x * 2, "its control flow"),
    ],
)
def test_a_batch_of_one_that_takes_another_way_is_refused(forward, reason, h, tmp_path):
    module, x = Module(forward, a=nn.Conv2d(2, 2, 1), b=nn.Conv2d(2, 2, 1)), normal(3, 2, 6, 6)
    gn.torch.load(module, X, handler=h).save(tmp_path / "net.safetensors")
    net = gn.Network.load(tmp_path / "net.safetensors", handler=h)
    np.testing.assert_allclose(net.predict(x), module(torch.from_numpy(x)).detach(), atol=1e-6)
    for training in (False, True):
        with pytest.raises(gn.ShapeError, match=f"a batch of one.*{reason}"):
            net.forward(gn.Volume.from_numpy(h, x[:1]), training=training)


def test_a_batch_of_one_is_refused_only_in_the_mode_that_differs(h):
    net, x = (
        gn.torch.load(Module(lambda m, x: x * 2 if m.training and len(x) > 1 else -x), X, handler=h),
        normal(1, 2, 6, 6),
    )
    np.testing.assert_array_equal(net.predict(x), -x)
    with pytest.raises(gn.ShapeError, match="a batch of one"):
        net.forward(gn.Volume.from_numpy(h, x))


def test_a_batch_of_one_that_gives_the_same_numbers_is_taken(h):
    def forward(m, x):
        turned = x.flatten(1).t()
        return m.fc(pooled(x)).view(len(x), -1) + turned.contiguous().t()[:, :3] + turned.t()[:, 3:6] / len(x)

    assert differences(Module(forward, fc=nn.Linear(2, 3)), X, handler=h) == []
    module, x = Module(lambda m, x: m.fc(pooled(x)).softmax(-1), fc=nn.Linear(2, 3)), normal(1, 2, 6, 6)
    with pytest.warns(UserWarning, match="keeps that axis"):
        net = gn.torch.load(module, X, handler=h)
    np.testing.assert_allclose(net.predict(x), module(torch.from_numpy(x)).detach()[None], atol=1e-6)


def test_a_size_that_the_module_read_is_not_applied_to_other_pictures(h):
    net = gn.torch.load(Module(lambda m, x: F.interpolate(F.avg_pool2d(x, 2), x.shape[2:])), X, handler=h)
    with pytest.raises(gn.ShapeError, match=r"\(N, 2, 6, 6\), but got \(1, 2, 8, 8\)"):
        net.predict(normal(1, 2, 8, 8))


def test_unsupported_operators_are_listed_together_with_their_modules(h):
    stages = [Module(lambda m, x: x.lgamma()), nn.Conv2d(2, 2, 1), Module(lambda m, x: x.sort()[0] + x.lgamma())]
    stages += [Module(lambda m, x: x[x > 0].sum() * x), Module(lambda m, x: x / x.max().item())]
    with pytest.raises(gn.DataError) as caught:
        gn.torch.load(Module(lambda m, x: m.body(x), body=nn.Sequential(*stages)), X, handler=h)
    assert str(caught.value).splitlines() == [
        "Cannot import Module: 4 operator(s) cannot be used.",
        "  lgamma, in 'body.0', 'body.2', is not a supported operator.",
        "  sort, in 'body.2', is not a supported operator.",
        "  index, in 'body.3', gives a shape that depends on the data.",
        "  item, in 'body.4', turns data into a Python number, on which no fixed graph can depend.",
    ]


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x.view_as(x)), staticmethod(lambda ctx, dy: -dy)


def remembering(m, x):
    m.state = m.conv(x) if getattr(m, "state", None) is None else m.conv(x) + m.state.detach()
    return m.state


def test_a_result_that_the_module_keeps_but_never_reads_is_no_state(h):
    def forward(m, x):
        m.latest, m.cache = m.conv(x), m.cache if hasattr(m, "cache") else m.conv.bias.exp()
        return m.latest * m.cache[0]

    net = gn.torch.load(module := Module(forward, conv=nn.Conv2d(2, 2, 1)), X, handler=h)
    assert not hasattr(module, "latest")
    np.testing.assert_allclose(net.predict(X), module(X).detach(), atol=1e-6)


def clipping(m, x):
    m.conv.weight.data = m.conv.weight.data.clamp(-1, 1)
    return m.conv(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda m, x: x if x.sum() > 0 else -x,
            r"control flow, or a shape, depends on the data at .*test_torch_import",
        ),
        (lambda m, x: Reversed.apply(m.conv(x)), "backward passes of its own, which torch.export drops: Reversed"),
        (lambda m, x: m.conv(x) if random.random() < 2 else x, "draws from Python's or NumPy's random numbers"),
        (remembering, "carries 'state' from one call to the next"),
        (lambda m, x: x + m.plain.add_(1), "changes 'plain', which is no buffer"),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "control flow.* depends on the data"),
        (lambda m, x: [y := m.conv(x), y.register_hook(torch.neg)], "puts a hook on a gradient"),
        (lambda m, x: nn.utils.rnn.pack_padded_sequence(x, [1, 1]).data, "packs sequences"),
        (clipping, "changes the parameter 'conv.weight'"),
        (lambda m, x: x + m.calls.add_(1), "changes a buffer, calls, even in evaluation mode"),
        (lambda m, x: m.conv(x[:, :1]), "it fails on the example at .* with RuntimeError"),
        (lambda m, x: x if F.batch_norm(x[..., 0, 0], None, None, training=True).any() else -x, "control flow"),
        (lambda m, x: None, "returns no tensor"),
        (lambda m, x: torch.fft.rfft(x).abs(), "fft_rfft, in the module itself, gives complex numbers"),
    ],
)
def test_what_a_fixed_graph_would_get_wrong_is_refused(forward, message, h):
    module = Module(forward, conv=nn.Conv2d(2, 2, 1), calls=torch.zeros(())).eval()
    before, module.plain = copy.deepcopy(module.state_dict()), torch.zeros(2, 1, 1)
    with pytest.raises(gn.DataError, match=message):
        gn.torch.load(module, X, handler=h)
    assert not module.training and not module.plain.any()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_wrong_arguments_are_named(h):
    with pytest.raises(gn.ConfigError, match=r"needs a torch\.nn\.Module, not the class ReLU"):
        gn.torch.load(nn.ReLU, X)
    with pytest.raises(gn.ConfigError, match="needs an example of each input"):
        gn.torch.load(small(), (1, 2, 6, 6), handler=h)
    with pytest.raises(gn.DataError, match="lazy layers"):
        gn.torch.load(nn.LazyLinear(2), X, handler=h)
    with pytest.raises(gn.ConfigError, match="takes a Network and then a module"):
        gn.torch.store(small(), gn.torch.load(small(), X, handler=h))


def test_store_into_a_module_that_does_not_fit_changes_nothing(h):
    net, wider, longer = gn.torch.load(small(), X, handler=h), small(), small()
    net.load_state_dict({key: x + 1 for key, x in net.state_dict().items()})
    wider.fc, longer.extra = nn.Linear(4, 5), nn.PReLU()
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    untied = gn.torch.load(tied, torch.zeros(1, 2), handler=h)
    tied[1].bias = tied[0].bias
    for source, module, message in (
        (net, wider, r"'fc.weight' is \(3, 4\), not \(5, 4\)"),
        (net, longer, "Missing: 'extra.weight'"),
        (untied, tied, "ties '0.bias' to '1.bias'"),
    ):
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(gn.Error, match=message):
            gn.torch.store(source, module)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_of_another_float_type_keeps_it(dtype, h):
    module = small().to(dtype, memory_format=torch.channels_last)
    net, weight = gn.torch.load(module, X, handler=h), module.fc.weight
    net.load_state_dict({"fc.weight": np.full((3, 4), 0.5)}, strict=False)
    gn.torch.store(net, module)
    assert module.fc.weight is weight and weight.dtype == dtype and (weight == 0.5).all()


def test_float32_weights_do_not_lift_16_bit_activations(h):
    def forward(m, x):
        return torch.cat([m.token.expand(len(x), -1, -1), (m.mix @ x.flatten(2)) * m.gain.sigmoid()], 1) + m.gain

    shapes = {"token": (1, 1, 36), "mix": (3, 2), "gain": (36,)}
    net = gn.torch.load(Module(forward, **{k: nn.Parameter(torch.rand(s)) for k, s in shapes.items()}), X, handler=h)
    assert net.forward(gn.Volume.from_numpy(h, normal(3, 2, 6, 6), dtype="bfloat16")).dtype.name == "bfloat16"


def test_features_on_the_last_axis_become_channels_again(h):
    def forward(m, x):
        y = m.down(F.gelu(m.up(m.norm(m.conv(x).permute(0, 2, 3, 1).contiguous())))) * m.gain + torch.arange(2)
        return x + y.permute(0, 3, 1, 2)

    parts = {"conv": nn.Conv2d(2, 2, 1), "norm": nn.LayerNorm(2), "up": nn.Linear(2, 5), "down": nn.Linear(5, 2)}
    module = prepared(Module(forward, **parts, gain=nn.Parameter(torch.ones(2))))
    assert differences(module, X, handler=h) == []
    net = gn.torch.load(module, X, handler=h)
    assert [net.node(name).shape for name in ("norm", "up", "down")] == [(2, 6, 6), (5, 6, 6), (2, 6, 6)]
    assert not [name for name in net.layers if "permute" in name]


@pytest.mark.only("cudnn")
def test_a_module_on_the_gpu_is_read_and_written_there(handler):
    for module, *examples in (FAMILIES["convolutions_then_lstm"](), (unusual(), X)):
        x = torch.randn(3, *examples[0].shape[1:])
        expected = module.eval()(x).detach()
        module.offset = getattr(module, "offset", x).cuda()
        net = gn.torch.load(module.cuda(), x.cuda(), handler=handler)
        np.testing.assert_allclose(net.predict(x.cuda()), expected, atol=1e-4)
        net.load_state_dict({"fc.bias": np.ones(3)}, strict=False)
        gn.torch.store(net, module)
        assert module.fc.bias.is_cuda and (module.fc.bias == 1).all()


def test_the_docs_three_lines_train_the_module():
    root, module = Path(__file__).parents[2], small()
    blocks = [
        re.search(r"```py\n(.*?)```", (root / page).read_text(), re.DOTALL)[1]
        for page in ("README.md", "docs/from-pytorch.md")
    ]
    x, y = torch.from_numpy(normal(8, 2, 6, 6)), torch.arange(8) % 3
    before = F.cross_entropy(module(x), y)
    exec(blocks[0], {"gn": gn, "module": module, "example": X, "loader": [(x, y)] * 3})
    assert blocks[0] == blocks[1] and F.cross_entropy(module(x), y) < before


def test_an_embedding_enters_the_steps_precision(h):
    class Spy(L.Layer):
        def apply(self, ctx, x):
            seen.extend([x.dtype.name] * ctx.runs)
            return x

    inner, seen = gn.torch.load(nn.Embedding(5, 2), torch.zeros(1, 3, dtype=torch.long), handler=h), []
    net = gn.Network(inner.inputs, Spy()(inner.outputs))
    gn.compile(lambda s, x: s(net, x), handler=h, precision="bfloat16")(np.ones((2, 3), int))
    assert seen == ["bfloat16"]


def test_an_imported_network_is_planned_as_the_same_one_in_our_layers(h):
    torchvision = pytest.importorskip("torchvision")
    module = torchvision.models.resnet18(num_classes=3)
    nets = gn.torch.load(module, torch.zeros(1, 3, 8, 8), handler=h), gn.models.resnet18((3, 8, 8), 3, handler=h)
    traces = [net._graph.apply(Sketch(), [net.inputs._like]) for net in nets]
    imported, native = ([(type(x.op), x.shape) for x in ancestors(rewrite(ys)) if x.inputs] for ys in traces)
    assert imported == native


def test_a_run_resumes_and_averages_with_buffers_of_every_kind(h, tmp_path):
    def trained(epochs, folder):
        torch.manual_seed(0)
        module = unusual()
        module.gain.requires_grad = False
        net, optimizer = (
            gn.torch.load(module, X, handler=h),
            gn.optimizers.AdamW(0.01, groups={"b.bias": {"rate_scale": 2}}),
        )
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, ema=0.5, run_dir=tmp_path / folder)
        trainer.fit([(normal(4, 2, 6, 6), np.arange(4) % 3)] * 3, epochs=epochs, resume=True, progress=False)
        np.testing.assert_array_equal(net.state_dict()["gain"], module.gain)
        gn.torch.store(trainer.ema, module)
        np.testing.assert_allclose(trainer.ema.predict(X), module.eval()(X).detach(), atol=1e-5)
        return module.state_dict()

    trained(1, "broken")
    torch.testing.assert_close(trained(2, "broken"), trained(2, "whole"), rtol=0, atol=0)
