"""Every error that the package raises on purpose."""


class Error(Exception):
    """Base of all of this package's errors."""


class ShapeError(Error, ValueError):
    """Shapes do not fit an operation, or each other."""


class ConfigError(Error, ValueError):
    """An option is wrong, or a call came in the wrong order."""


class DataError(Error, ValueError):
    """A data set, an array's contents or a file cannot be used."""


class BackendError(Error):
    """A device or its library is missing, closed or failing."""


class OutOfMemoryError(Error):
    """The device has no room for an allocation. Its handler stays usable."""


class DivergedError(Error):
    """Training gave non-finite gradients too many times in a row."""
