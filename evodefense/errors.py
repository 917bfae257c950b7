"""The exceptions that EvoDefense raises. None of them ever quotes a model's draft."""

import importlib
from types import ModuleType


class EvoDefenseError(Exception):
    """Base of every error raised by this package."""


class ConfigError(EvoDefenseError, ValueError):
    """A setting, model name or folder cannot be used."""


class InputError(EvoDefenseError, ValueError):
    """A request or a file is malformed."""


class TooLargeError(InputError):
    """An input is past a stated limit."""


class ModelError(EvoDefenseError):
    """A model or a check gave no usable result. `kind` is a short, text-free cause."""

    def __init__(
        self, kind: str, *, status: int | None = None, retry_after: str = "", role: str = ""
    ) -> None:
        super().__init__(kind)
        self.kind = kind
        self.role = role
        self.status = status
        self.retry_after = retry_after


class StoreError(EvoDefenseError):
    """The experience memory cannot be opened, read or written."""


class StoreBusyError(StoreError):
    """Another process owns the memory folder."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the package {error.name!r}. Install the {extra!r} extra: "
            f'pip install ".[{extra}]" in the EvoDefense checkout.'
        ) from None
