"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

Output = Annotated[Path, Parameter(alias="-o")]
Count = Annotated[int, Parameter(validator=validators.Number(gte=1, lte=10**9))]
Seed = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]
Threads = Annotated[
    int | None,
    Parameter(
        validator=validators.Number(gte=1, lte=1024),
        show_default=False,
        help="CPU threads. All cores by default.",
    ),
]
Json = Annotated[
    bool, Parameter(name="--json", show_default=False, help="Print one JSON object to stdout.")
]
