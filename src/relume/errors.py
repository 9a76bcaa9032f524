"""The errors that a user can cause, and the import of optional libraries."""

import importlib.util


class RelumeError(Exception):
    """Bad input or a bad set-up. The message names the cause and the cure."""


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(extra: str, *modules: str) -> None:
    """Raise an error with the install command unless all of `modules` can be imported."""
    missing = [name for name in modules if not is_installed(name)]
    if missing:
        raise RelumeError(
            f"This needs {', '.join(missing)}, from Relume's '{extra}' extra. "
            f'Install it by running this in a clone of Relume: pip install ".[{extra}]"'
        )
