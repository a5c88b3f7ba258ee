"""PyTorch's own loaders, data sets and tensors, on the host and on the handler's GPU."""

import numpy as np
import pytest

from tests.trainers.test_loaders import BATCHES, X, Y, assert_same_weights, fit, trainer_on

torch = pytest.importorskip("torch")
DataLoader, TensorDataset = torch.utils.data.DataLoader, torch.utils.data.TensorDataset


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(X, Y)


class Busy:
    """Each batch is the last of much work on PyTorch's stream, in a buffer that the next overwrites."""

    def __iter__(self):
        buffer, ballast = torch.empty(8, 2, 4, 4, device="cuda"), torch.ones(4096, 4096, device="cuda")
        for x, y in BATCHES:
            x, y = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
            buffer.fill_(9)
            zero = (ballast @ ballast @ ballast)[0, 0] * 0
            yield torch.add(x, zero, out=buffer[: len(x)]), y.cpu() if len(x) == 8 else y


@pytest.mark.only("cpu", "cudnn")
def test_loaders_train_as_their_batches_do(backend):
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    loaders = [
        DataLoader(TensorDataset(x, y), 8, num_workers=1, pin_memory=backend == "cudnn"),
        DataLoader(Stream(), 8),
        [(a.double().requires_grad_(), b) for a, b in DataLoader(TensorDataset(x, y), 8)],
    ]
    if backend == "cudnn":
        last = x.cuda().contiguous(memory_format=torch.channels_last)
        gaps = x.cuda().repeat_interleave(2, 3)[..., ::2]
        loaders += [DataLoader(TensorDataset(x.cuda(), y.cuda()), 8), Busy()]
        loaders += [list(zip(each.split(8), y.cuda().split(8))) for each in (last, gaps)]
    expected = trainer_on(backend)
    fit(expected, BATCHES)
    for loader in loaders:
        trainer = trainer_on(backend)
        fit(trainer, loader)
        assert_same_weights(trainer, expected)
        assert trainer.evaluate(loader) == pytest.approx(expected.evaluate((X, Y)), rel=1e-4)
        np.testing.assert_allclose(trainer.net.predict(loader), expected.net.predict(X), atol=1e-4)


@pytest.mark.only("cpu", "cudnn")
def test_a_data_set_and_a_pair_of_tensors_train_as_arrays_do(backend):
    x, y = (torch.from_numpy(each).to("cuda" if backend == "cudnn" else "cpu") for each in (X, Y))
    expected = trainer_on(backend)
    fit(expected, (X, Y))
    for data in (TensorDataset(x, y), (x, y)):
        fit(trainer := trainer_on(backend), data)
        assert_same_weights(trainer, expected)
    np.testing.assert_allclose(trainer.net.predict(x.bfloat16()), expected.net.predict(X), atol=0.1)


@pytest.mark.only("cpu", "cudnn")
def test_a_bare_stream_of_samples_is_not_taken_for_batches(backend):
    with pytest.raises(Exception, match=r"Batch 0 \(counting from 0\) of the training data: .* but got \(2, 4, 4\)"):
        fit(trainer_on(backend), Stream())
