"""A layer and a loss that keep what a step gave them."""

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

BATCH = 200


def remember(ctx, x):
    if ctx.training and x.shape[0] == BATCH:
        ctx.update(ctx.state("seen", x.shape), x)


class Spy(L.Layer):
    def apply(self, ctx, x):
        remember(ctx, x)
        return x * ctx.parameter("factor", (1,), init=1.0)


class SpyingLoss(gn.losses.Loss):
    class Config(L.Config):
        ignore_index: int | None = None

    def apply(self, ctx, y, target):
        remember(ctx, target)
        return y


def trainer_for(h, shape, augment, *after, ignore_index=None):
    spy, loss = Spy(), SpyingLoss(ignore_index)
    net = gn.Network.chain(shape, [spy, *after], handler=h)
    trainer = gn.Trainer(net, loss, gn.optimizers.SGD(0), batch_size=BATCH, precision="float32", augment=augment)
    return trainer, lambda: (spy.seen.to_numpy(), loss.seen.to_numpy())


def seen(h, augment, x, target, *after, **options):
    """What one step makes of many copies of a sample."""
    trainer, look = trainer_for(h, x.shape, augment, *after, **options)
    trainer.fit([np.stack([each] * BATCH) for each in (x, target)], epochs=1, progress=False)
    return look()
