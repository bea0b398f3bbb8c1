"""Optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, from the {extra!r} extra of dualrl-plugins. "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error
