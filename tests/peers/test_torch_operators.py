"""Each family of PyTorch's operators, imported and held against PyTorch: values and gradients, at other batches."""

import pytest

import gocunets_py as gn

torch = pytest.importorskip("torch")

from tests.peers.handwritten import Module  # noqa: E402
from tests.peers.modules import differences  # noqa: E402

F, nn = torch.nn.functional, torch.nn


def in_place(x):
    y = x * 1
    row, flat = y[:, 1], y.flatten(1)
    y[:, :, ::2] = 3
    y.transpose(1, 2)[:, 1].mul_(x[:, :, 0])
    y.narrow(1, 2, 2).add_(1)
    flat[:, -1] -= x.sum((1, 2, 3))
    y[y > 2.5] = 0.5
    return y, row, flat, y.clone().unsqueeze_(1).relu_(), torch.mul(x.detach(), 2, out=torch.empty_like(x))


def unseen_by_autograd(x):
    y, z = x * 1, x * 1
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True)
        y.clamp_(-0.5, 0.5)
    z.data = z.data.round()
    return y * scale, z, x.data * x, x.detach() + x


def attending(x):
    mask = torch.ones(6, 6).tril().bool().roll(1, 0)
    attend = F.scaled_dot_product_attention
    grouped = attend(x, x[:, :2], x[:, 2:], enable_gqa=True)
    return attend(x, x, x, mask), attend(x, x, x, x[..., :6], scale=0.3), attend(x, x, x, is_causal=True), grouped


# Each takes (N, 4, 6, 8), and gives several results, so that few exports cover many operators.
CASES = {
    "activations": lambda x: [
        *(f(x * 3) for f in (F.relu6, F.selu, F.mish, F.silu, F.hardswish, F.hardsigmoid, F.softsign, F.tanhshrink)),
        *(f(x) for f in (F.logsigmoid, F.softshrink, F.hardshrink, F.hardtanh, F.gelu, F.glu, F.elu, torch.tanh)),
        *(F.celu(x, 2), F.softplus(x * 9, 2, 5), F.threshold(x, 0.2, -1), F.gelu(x, approximate="tanh"), F.rrelu(x)),
        *(F.softmin(x, 1), F.log_softmax(x, 2), F.prelu(x, x.new_tensor([0.1, 0.2, 0.3, 0.4]))),
    ],
    "functions": lambda x: [
        *(f(x) for f in (torch.exp, torch.exp2, torch.expm1, torch.sin, torch.cos, torch.sinh, torch.cosh, torch.erf)),
        *(f(x.abs() + 1) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.rsqrt, torch.reciprocal)),
        *(f(x * 3) * x for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.square)),
        *(
            (x / 5).tan(),
            2**x,
            x.abs() ** x,
            1 - x,
            1 / x,
            -x,
            x.clamp(min=0.1),
            x.clamp(max=0.1),
            x.clamp(-x.abs(), x / 2),
        ),
    ],
    "pairs": lambda x: [
        *(torch.add(x, x.flip(1), alpha=2), torch.sub(x, x.flip(1), alpha=2), torch.rsub(x, 1, alpha=3)),
        *(torch.max(x, x.flip(1)), torch.minimum(x, x.flip(1)), x.lerp(x.flip(1), 0.3), x.addcmul(x, x, value=2)),
        *(x.addcdiv(x, x.exp()), x % 0.7, x.fmod(0.7), x.div(0.3, rounding_mode="trunc"), x.detach() // 0.3),
        *(torch.where(x > 0, x, 2.0), x.masked_fill(x <= 0, -1), x.log().detach().nan_to_num(2)),
        *(x * ((x > 0) & ~(x >= 1) | (x < -1)), x * ((x > 0) ^ (x > 1)), x * x.long(), x * x.bool().logical_not()),
    ],
    "reductions": lambda x: [
        *(x.sum(1), x.mean((1, 3), True), x.prod(1), x.round().detach().add(x - x.detach()).amax((2, 3)), x.amin(1)),
        *(x.max(1)[0], x.min(2, True)[1] * x, x.argmax(1, True) * x, x.var((2, 3)), x.std(1, False, True)),
        *(*torch.var_mean(x, 1, correction=0), *torch.std_mean(x, (1, 2)), x.logsumexp(1), x.cumsum(2), x - x.max()),
        *(x.norm(dim=1), x.norm(1, (2, 3)), x.norm(3, 1), x.norm(float("inf"), 1), torch.linalg.norm(x, dim=(2, 3))),
        *(x * (x > 1).any(1, True), x * (x > -1).all(1, True), F.cosine_similarity(x, x[:, :, :1]), x / x.std()),
    ],
    "products": lambda x: [
        *(x @ x.mT, x @ x[0, 0, 0], x[0, 0, :, 0] @ x, torch.bmm(x[:, 0], x[:, 1].transpose(1, 2))),
        *(torch.baddbmm(x[:, 0, :, :6], x[:, 1], x[:, 2].mT, beta=2, alpha=3), torch.outer(x[:, 0, 0, 0], x[0, 0, 0])),
        *(torch.einsum("nchw,ndhw->ncd", x, x), torch.einsum("...w,...w", x, x[:, :1]), torch.einsum("nchw->nwc", x)),
        *(
            torch.einsum("nch,nhw,nw->nc", x[..., 0], x[:, 0], x[:, 0, 0]),
            F.bilinear(x[:, 0, 0], x[:, 1, :, 0], x[0].mT),
        ),
    ],
    "shapes": lambda x: [
        *(
            x.view(len(x) * 4, -1),
            x.unflatten(1, (2, 2)).movedim(1, -1),
            x[:, :1, None].squeeze((1, 2)),
            x.swapaxes(1, 3),
        ),
        *(x[:, :1].expand_as(x), x.repeat(1, 2, 1, 3), x.tile(2), x.repeat_interleave(2, 1), x.roll((1, -3), (2, 3))),
        *(torch.stack(x.unbind(1), -1), *x.split([1, 3], 1), *x.tensor_split(3, 3), x.narrow(3, -3, 2), x.tril(1)),
        *(
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.channel_shuffle(x, 2),
            torch.hstack([x, x]),
            x[1:],
            x / len(x),
        ),
        *(F.pad(x, (1, 2, 0, 1), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, -1, 0, 0, 2, 0), value=2),
    ],
    "windows": lambda x: [
        *(x.unfold(2, 3, 2), F.unfold(x, 3, 2, 1, 2), F.fold(x.flatten(2), (7, 9), 2), F.local_response_norm(x, 3)),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x[:, 0], (1, 2)), F.lp_pool2d(x, 2, 2)),
        *(F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3)),
        *(F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool2d(x, (4, 3)), F.adaptive_avg_pool1d(x[:, 0, 0], 3)),
        torch.mul(*F.max_pool2d(x, 3, 2, 1, return_indices=True)),
    ],
    "resizing": lambda x: [
        *(F.interpolate(x, (9, 5), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")),
        *(
            F.interpolate(x, scale_factor=scale, mode=mode)
            for scale in (2, 1.7, 1.05, 2.05)
            for mode in ("nearest", "bilinear")
        ),
        *(F.interpolate(x, (3, 5), mode="bilinear", antialias=True), F.interpolate(x[:, 0], 16, mode="linear")),
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        *(F.grid_sample(x, x[:, :2].movedim(1, -1), mode, "border", True) for mode in ("bilinear", "nearest")),
    ],
    "indexing": lambda x: [
        *(
            x[:, [2, 0, 0, -1]],
            x[:, [0, 1], :, [3, -1]],
            x[:, :, [0, 5], [1, 2]],
            x.index_select(3, torch.tensor([1, 3])),
        ),
        *(x.gather(1, x.argmax(1, True)), x[torch.arange(len(x)), x[..., 0, 0].argmax(1)]),
        F.one_hot(x[:, :, 0, 0].argmax(1), 4) * x[:, :, 0, 0],
    ],
    "norms": lambda x: [
        *(F.layer_norm(x, (6, 8)), F.layer_norm(x, (8,), x[0, 0, 0]), F.group_norm(x, 2), F.instance_norm(x)),
        *(F.rms_norm(x, (8,), x[0, 0, 0], 1e-3), F.batch_norm(x, None, None, training=True), F.normalize(x)),
    ],
    "convolutions": lambda x: [
        *(
            F.conv2d(x, x[0, :, None, :2, :3], x[0, :, 0, 0], groups=4, padding="same"),
            F.conv1d(x[0, 0], x[0, :, :, :3]),
        ),
        F.conv_transpose2d(x, x[0, :, None, :3, :3], None, 2, 1, 1, 2),
    ],
    "attention": attending,
    "in place": in_place,
    "unseen by autograd": unseen_by_autograd,
    "constants": lambda x: x * torch.linspace(0, 1, 8).atan() + torch.eye(6, 8).cumprod(1) + torch.full_like(x, 2.5),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_agree(name):
    module = Module(lambda m, x: CASES[name](x * m.scale), scale=nn.Parameter(torch.rand(4, 6, 8) + 0.5))
    assert differences(module, torch.zeros(5, 4, 6, 8), handler=gn.Handler("reference")) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, 2, batch_first=True, bias=False, bidirectional=True),
        lambda: nn.RNN(3, 4, batch_first=True, nonlinearity="relu"),
        lambda: Module(
            lambda m, x: m.rnn(x, m.h.repeat(1, len(x), 1)),
            rnn=nn.GRU(3, 4, batch_first=True),
            h=nn.Parameter(torch.rand(1, 1, 4)),
        ),
        lambda: Module(lambda m, x: m.a(x[:, 1], m.b(x[:, 0])), a=nn.GRUCell(3, 4), b=nn.RNNCell(3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrences_agree_with_their_states(make):
    assert differences(make(), torch.zeros(2, 5, 3), handler=gn.Handler("reference")) == []
