"""What goes wrong other than an argument. Those raise `ValueError` or `TypeError`."""


class AnycclError(RuntimeError):
    """The system, the device or a peer has failed."""

    __module__ = "anyccl"


class ConfigError(AnycclError):
    """A setting is wrong or missing."""

    __module__ = "anyccl"


class MismatchError(AnycclError):
    """Ranks disagree about a call or a setting."""

    __module__ = "anyccl"


class RemoteError(AnycclError):
    """A peer died, left, aborted or cannot be reached."""

    __module__ = "anyccl"


class TimedOutError(AnycclError):
    """Nothing moved for the group's timeout, or a wait's own has passed."""

    __module__ = "anyccl"


class AbortedError(AnycclError):
    """This rank has aborted the group."""

    __module__ = "anyccl"


class UnsupportedError(AnycclError):
    """The hardware cannot do it, such as address a window on another host."""

    __module__ = "anyccl"


class PlanError(ValueError):
    """An algorithm cannot be read or made, or is not right."""

    __module__ = "anyccl.plan"
