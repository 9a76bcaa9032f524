"""The credit that a trained model owes its data."""

from typing import Any


def credit_lines(sources: list[dict[str, Any]]) -> list[str]:
    """Each source has a name, a licence and creators."""
    return [f"{s['name']} ({s['licence']}), by {', '.join(s['creators'])}" for s in sources]
