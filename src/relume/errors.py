"""The errors that a user can cause, and the import of optional libraries."""

import importlib.util


class RelumeError(Exception):
    """Bad input or a bad set-up. The message names the cause and the cure."""


def require(extra: str, *modules: str) -> None:
    """Raise an error with the install command unless all of `modules` can be imported."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise RelumeError(
            f"This needs {', '.join(missing)}, from Relume's '{extra}' extra. "
            f'Install it by running this in a clone of Relume: pip install ".[{extra}]"'
        )
