"""Every error that the package raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of all of this package's errors.

    >>> try:
    ...     L.Conv(0, 3)
    ... except gn.Error as error:
    ...     print(type(error).__name__)
    ConfigError
    """


class ShapeError(Error, ValueError):
    """Shapes do not fit an operation, or each other.

    >>> L.Conv(8, 5).output_shape((2, 3, 4, 4))
    Traceback (most recent call last):
    gocunets_py.errors.ShapeError: Conv(out_channels=8, kernel=5) ...
    """


class ConfigError(Error, ValueError):
    """An option is wrong, or a call came in the wrong order.

    >>> L.Dropout(1.5)
    Traceback (most recent call last):
    gocunets_py.errors.ConfigError: Dropout cannot take rate=1.5: ...
    """


class DataError(Error, ValueError):
    """A data set, an array's contents or a file cannot be used.

    >>> gn.data.load("nowhere")
    Traceback (most recent call last):
    gocunets_py.errors.DataError: 'nowhere' does not exist. ...
    """


class BackendError(Error):
    """A device or its library is missing, closed or failing.

    >>> h.close()
    >>> x.to_numpy()
    Traceback (most recent call last):
    gocunets_py.errors.BackendError: This Handler has been closed, ...
    """


class OutOfMemoryError(Error):
    """The device has no room for an allocation. Its handler stays usable.

    >>> try:
    ...     y = net.predict(images)
    ... except gn.OutOfMemoryError:
    ...     y = net.predict(images, batch_size=1)
    """


class DivergedError(Error):
    """Training gave non-finite gradients too many times in a row.

    >>> trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(1e30))
    >>> trainer.fit((images, np.ones((2, 10))), epochs=50, progress=False)
    Traceback (most recent call last):
    gocunets_py.errors.DivergedError: ...
    """


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Puts a subject before the predicate that an operation raised."""
    try:
        yield
    except Error as error:
        if label:
            text = str(error)
            error.args = (f"{label} {text}" if text[:1].islower() else f"{label.removesuffix(' that')}: {text}",)
        raise
