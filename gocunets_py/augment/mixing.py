"""Augmentations that mix each sample with the one at the mirrored place of its batch, which is shuffled anyway."""

from typing import Any

import numpy as np
from pydantic import PositiveFloat

from .. import ops
from ..nn import config as configs
from ..ops import Value
from .augmentation import Augmentation, Context, choice, each_sample, spatial_axes
from .resampling import centres

DRAWS = 4096


def _beta(ctx: Context, x: Value, alpha: float) -> Value:
    """Exact methods reject and retry, which a fixed step cannot, so each sample picks from draws made beforehand."""
    draws = np.random.default_rng(0).beta(alpha, alpha, DRAWS).astype(np.float32)
    return ops.keep(ops.gather(np.concatenate([draws, 1 - draws]), choice(ctx, x, 2 * DRAWS)))  # type: ignore[arg-type]


def _blended(x: Value, share: Value) -> Value:
    """With `share` of the partner."""
    share = ops.reshape(share, (-1,) + (1,) * (x.ndim - 1))
    return x * (1 - share) + ops.flip(x, [0]) * share


class Mixup(Augmentation):
    """Blends each sample and its target with another's, by a share drawn from Beta(`alpha`, `alpha`).

    Labels become probabilities, which the built-in losses take.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.Mixup(0.2)])
    """

    class Config(configs.Config):
        alpha: PositiveFloat = 1.0

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        share = _beta(ctx, x, self.alpha)
        return _blended(x, share), ctx.map_targets(y, mix=lambda target: _blended(target, share))


class CutMix(Augmentation):
    """Pastes into each sample a box of another, whose share of the area is drawn from Beta(`alpha`, `alpha`).

    The box may overhang the edge. Per-pixel targets get the same box; others are blended by its area, as in `Mixup`.

    >>> trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), augment=[gn.augment.CutMix(1.0)])
    """

    class Config(configs.Config):
        alpha: PositiveFloat = 1.0

    def apply(self, ctx: Context, x: Value, y: Any) -> tuple[Value, Any]:
        axes = spatial_axes(x)
        side, edges, share = _beta(ctx, x, self.alpha) ** (1 / len(axes)), [], ops.full((), 1)
        for axis in axes:
            middle, extent = each_sample(ctx, x), x.shape[axis]
            low, high = (ops.floor(ops.clip(middle + way * side, 0, 1) * extent + 0.5) / extent for way in (-0.5, 0.5))
            edges.append((ops.keep(low), ops.keep(high)))
            share = share * (high - low)

        def paste(picture: Value, fill: int = 0) -> Value:
            inside = ops.full((), True, bool)
            for centre, (low, high) in zip(centres(picture.shape[2:]), edges):
                inside = inside & (centre >= low) & (centre < high)
            return ops.where(inside, ops.flip(picture, [0]), picture)

        return paste(x), ctx.map_targets(y, masks=paste, mix=lambda target: _blended(target, ops.keep(share)))
