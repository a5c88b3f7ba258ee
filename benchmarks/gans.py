"""Times a DCGAN step and a WGAN-GP step beside each way that PyTorch has to run them, and prints the ratios.

python -m benchmarks.gans [dcgan] [wgan-gp] [--backend cpu] [--width 64] [--batch 128] [--no-compile]

Images are 3x32x32, and the optimizer is Adam. WGAN-GP updates its critic five times a step, and its critic has group
norms. On a GPU both sides use bfloat16, and PyTorch has a CUDA graph, channels last, cudnn.benchmark and fused Adam.
torch.compile cannot differentiate twice, so the penalty's pass through the critic stays eager.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

from .contenders import alone_on_the_gpu

CODE, CRITIC_UPDATES, RATE, BETAS, RUNS = 100, 5, 2e-4, (0.5, 0.9), 7


def ours(name, real, width, h):
    layers = [L.Dense(64 * width, bias=False), L.Reshape((4 * width, 4, 4)), L.BatchNorm(), L.ReLU()]
    for channels in (2 * width, width):
        layers += [L.ConvTranspose(channels, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.ReLU()]
    generator = gn.Network.chain((CODE,), [*layers, L.ConvTranspose(3, 4, stride=2, padding=1), L.Tanh()], handler=h)
    layers = [L.Conv(width, 4, stride=2, padding=1), L.LeakyReLU(0.2)]
    for channels in (2 * width, 4 * width):
        norm = L.BatchNorm() if name == "dcgan" else L.GroupNorm(1)
        layers += [L.Conv(channels, 4, stride=2, padding=1, bias=False), norm, L.LeakyReLU(0.2)]
    critic = gn.Network.chain((3, 32, 32), [*layers, L.Flatten(), L.Dense(1)], handler=h)
    generator_optimizer, critic_optimizer = (gn.optimizers.Adam(RATE, betas=BETAS) for _ in range(2))
    bce, ops, batch = gn.losses.BinaryCrossEntropy(), gn.ops, real.shape[1]

    def dcgan(s, batches):
        fake = s(generator, s.normal((batch, CODE)))
        d = s(bce, s(critic, batches[0]), 1) + s(bce, s(critic, ops.stop_gradient(fake)), 0)
        s.update(critic_optimizer, s.grad(d, critic))
        g = s(bce, s(critic, fake), 1)
        s.update(generator_optimizer, s.grad(g, generator))
        return d, g

    def wgan_gp(s, batches):
        for x in batches:
            fake = ops.stop_gradient(s(generator, s.normal((batch, CODE))))
            between = fake + s.random((batch, 1, 1, 1)) * (x - fake)
            slope = s.grad(ops.reduce(s(critic, between), "add"), between)
            penalty = ops.reduce((ops.sqrt(ops.reduce(slope**2, "add", (1, 2, 3)) + 1e-12) - 1) ** 2, "avg")
            d = ops.reduce(s(critic, fake), "avg") - ops.reduce(s(critic, x), "avg") + 10 * penalty
            s.update(critic_optimizer, s.grad(d, critic))
        g = -ops.reduce(s(critic, s(generator, s.normal((batch, CODE)))), "avg")
        s.update(generator_optimizer, s.grad(g, generator))
        return d, g

    batches = [gn.Volume.from_numpy(h, x, layout="channels_last") for x in real]
    step = gn.compile(dcgan if name == "dcgan" else wgan_gp)
    return step, lambda: step(batches)


def pytorch(name, real, width, device, compiles):
    import torch
    from torch import nn

    torch.backends.cudnn.benchmark, on_gpu, batch = True, device == "cuda", real.shape[1]
    layers = [nn.Linear(CODE, 64 * width, bias=False), nn.Unflatten(1, (4 * width, 4, 4))]
    layers += [nn.BatchNorm2d(4 * width), nn.ReLU()]
    for n in (2 * width, width):
        layers += [nn.ConvTranspose2d(2 * n, n, 4, 2, 1, bias=False), nn.BatchNorm2d(n), nn.ReLU()]
    generator = nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh())
    layers = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for n in (2 * width, 4 * width):
        norm = nn.BatchNorm2d(n) if name == "dcgan" else nn.GroupNorm(1, n)
        layers += [nn.Conv2d(n // 2, n, 4, 2, 1, bias=False), norm, nn.LeakyReLU(0.2)]
    critic = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 1))
    optimizers = {}
    for net in (generator, critic):
        net.to(device, memory_format=torch.channels_last)
        optimizers[net] = torch.optim.Adam(net.parameters(), RATE, BETAS, fused=True, capturable=on_gpu)
    batches = [torch.from_numpy(x).to(device, memory_format=torch.channels_last) for x in real]
    softplus = nn.functional.softplus

    def piece(function, compiles=compiles):
        run = torch.compile(function, dynamic=False) if compiles else function

        def mixed(*arguments):
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
                return run(*arguments)

        return mixed

    def update(net, loss):
        optimizers[net].zero_grad()
        loss.backward()
        optimizers[net].step()

    def update_generator(loss, fake):
        critic.requires_grad_(False)
        update(generator, loss(fake))
        critic.requires_grad_(True)

    make = piece(lambda: generator(torch.randn(batch, CODE, device=device)))
    told_apart = piece(lambda x, fake: softplus(-critic(x).float()).mean() + softplus(critic(fake).float()).mean())
    fooled = piece(lambda fake: softplus(-critic(fake).float()).mean())
    gap = piece(lambda x, fake: critic(fake).float().mean() - critic(x).float().mean())
    score, eager_critic = piece(lambda fake: -critic(fake).float().mean()), piece(critic.forward, False)

    def dcgan():
        fake = make()
        update(critic, told_apart(batches[0], fake.detach()))
        update_generator(fooled, fake)

    def wgan_gp():
        for x in batches:
            with torch.no_grad():
                fake = make()
            between = torch.lerp(fake.float(), x, torch.rand(batch, 1, 1, 1, device=device)).requires_grad_()
            (slope,) = torch.autograd.grad(eager_critic(between).sum(), between, create_graph=True)
            penalty = (((slope.square().sum((1, 2, 3)) + 1e-12).sqrt() - 1) ** 2).mean()
            update(critic, gap(x, fake) + 10 * penalty)
        update_generator(score, make())

    step = dcgan if name == "dcgan" else wgan_gp
    if not on_gpu:
        step()
        return step, lambda: None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda kept=step: graph.replay(), torch.cuda.synchronize


def milliseconds(contenders, steps):
    """They take turns, so that a drifting machine slows all alike."""
    times = {name: [] for name in contenders}
    for _ in range(1 + RUNS):
        for name, (step, wait) in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            wait()
            times[name].append((time.perf_counter() - start) / steps * 1e3)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", default=["dcgan", "wgan-gp"])
    parser.add_argument("--backend", default="cudnn", choices=["cudnn", "cpu"])
    parser.add_argument("--width", type=int, default=64, help="the channels at the largest size")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a while")
    parser.add_argument("--explain", action="store_true", help="then list our launches")
    parser.add_argument("--wait", action="store_true", help="once all is compiled, say so and wait for a line")
    args = parser.parse_args()
    h, device = gn.Handler(args.backend), "cpu" if args.backend == "cpu" else "cuda"
    print(h)
    ready = {}
    for name in args.steps:
        shape = (1 if name == "dcgan" else CRITIC_UPDATES, args.batch, 3, 32, 32)
        real = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        with alone_on_the_gpu():  # both pick their convolutions by timing
            step, run = ours(name, real, args.width, h)
            assert all(np.isfinite(float(loss)) for loss in run())
            contenders = {"ours": (run, h.synchronize), "eager": pytorch(name, real, args.width, device, False)}
        if not args.no_compile:
            try:
                contenders["compiled"] = pytorch(name, real, args.width, device, True)
            except Exception as error:
                print(f"{name}: torch.compile failed, so the ratio leaves it out: {error!r:.500}", flush=True)
        ready[name] = step, contenders
    if args.wait:
        print("ready", flush=True)
        sys.stdin.readline()
    for name, (_, contenders) in ready.items():
        times = milliseconds(contenders, 2 if device == "cpu" else 20)
        ratio = times["ours"] / min(time for who, time in times.items() if who != "ours")
        figures = "".join(f"  {who} {time:.3f} ms" for who, time in times.items())
        print(f"{name:8}{figures}  ratio to the fastest {ratio:.2f}", flush=True)
    for step, _ in ready.values() if args.explain else ():
        print(step.explain(), flush=True)


if __name__ == "__main__":
    main()
