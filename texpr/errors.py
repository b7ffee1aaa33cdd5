"""The errors that a user can cause. Each is also the built-in error that Python would raise."""


class TexprError(Exception):
    """Base of every error that a user can cause. Anything else is a fault in texpr."""


class InvalidValue(TexprError, ValueError):
    """A size, shape, name or option is wrong."""


class UnusualSize(InvalidValue):
    """The sizes are valid for an imported model, but it was compiled on an assumption that they break."""


class InvalidType(TexprError, TypeError):
    """A dtype, or the kind of an argument, is wrong."""


class OutOfRange(TexprError, IndexError):
    """A subscript falls outside its tensor."""


class NoSuchAttribute(TexprError, AttributeError):
    """An op uses an attribute that a tensor does not have."""


class ParseError(TexprError, ValueError):
    """Text or a model file cannot be read."""


class MissingFile(TexprError, FileNotFoundError):
    """A named file does not exist."""


class Unsupported(TexprError, NotImplementedError):
    """The request is valid, but texpr or the chosen target cannot do it."""


class Unavailable(TexprError, RuntimeError):
    """A device or a tool that the request needs is missing."""


class OutOfMemory(TexprError, MemoryError):
    """A run needs more memory than can be had."""


class SimulationError(TexprError, RuntimeError):
    """A kernel broke one of the device's rules under simulation."""


class DeviceError(TexprError, RuntimeError):
    """A vendor's compiler rejected the generated code, or a card failed to run it."""
