"""`relume inspect`"""

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from relume.cli import options
from relume.cli.text import parse_size, printable
from relume.models.registry import open_container

_CONTAINERS = {
    "relume": "a Relume model",
    "dll": "NVIDIA's DLL",
    "resource": "a resource of packed records",
    "opendlss": "an OpenDLSS-NR model folder",
    "mlx-packed": "MLX-DLSS, packed",
    "mlx-logical": "MLX-DLSS, logical",
    "mlx-package": "an MLX-DLSS package",
    "pytorch": "a DLSS5-Pytorch checkpoint",
}


def _by(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Container", _CONTAINERS[report["container"]]
    for network, name in report["resources"].items():
        choice = "shown here" if network == report["network"] else f"choose it with :{network[-2:]}"
        yield "Resource", f"{name}, {network} ({choice})"
    yield "Model", f"{report['model']}, for {report['precision']} precision"
    yield "Controls", ", ".join(report["controls"]) or "none"
    yield "Blend scale", str(report["blend_scale"])
    for found in report["hashes"]:
        name = found["known_as"] or ("unknown" if report["network"] else None)
        yield "SHA-256", f"{found['sha256']}  {found['of']}" + (f": {name}" if name else "")
    yield "Blocks", f"{report['blocks']}, in {report['records']} records"
    yield "Parameters", f"{report['parameters']:,}, in {report['payload_bytes']:,} bytes"
    field = f"a field of {_by(report['field'])}"
    yield "Work", f"{report['macs'] / 1e9:.2f} GMAC for a {_by(report['size'])} frame ({field})"


def _upscaler_facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    layout = report["layout"]
    extras = [name.replace("_", " ") for name in ("table_mixer", "residual") if layout[name]]
    yield "Container", "a Relume upscaler, for `relume upscale`"
    yield "Model", report["model"]
    yield "SHA-256", report["sha256"]
    yield "Blocks", str(len(report["map"])) + "".join(f", with the {name}" for name in extras)
    yield "Parameters", f"{report['parameters']:,}, in {report['payload_bytes']:,} bytes"
    field = f"a field of {_by(report['field'])}"
    yield "Work", f"{report['macs'] / 1e9:.2f} GMAC from a {_by(report['size'])} frame ({field})"


def _stage_rows(report: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "Block", "Windows", "Width", "Heads", "Parameters"
    for block in report["map"]:
        numbers = (f"{block[key]:,}" for key in ("width", "heads", "parameters"))
        yield block["name"], "shifted" if block["shifted"] else "plain", *numbers


def _block_rows(report: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "Block", "Kind", "Width", "Grid", "Records", "Bytes", "Parameters", "GMAC"
    for block in report["map"]:
        steps = (block[key] for key in ("kind", "ffn", "entry", "exit"))
        yield (
            str(block["block"]),
            ", ".join(step for step in steps if step not in (None, "none")),
            str(block["width"]),
            _by(block["grid"]),
            *(f"{n:,}" for n in (len(block["records"]), block["bytes"], block["parameters"])),
            f"{block['macs'] / 1e9:.2f}",
        )


def _shape_rows(report: dict[str, Any]) -> Iterator[Sequence[str]]:
    """Blocks with the same tensors share a row."""
    blocks: dict[str, list[str]] = {}
    for block in report["map"]:
        tensors = (tensor for record in block["records"] for tensor in record["tensors"])
        shapes = "  ".join(f"{tensor['name']}[{_by(tensor['shape'])}]" for tensor in tensors)
        blocks.setdefault(shapes, []).append(str(block["block"]))
    yield "Blocks", "Tensors"
    for shapes, numbers in blocks.items():
        yield " ".join(numbers), shapes


def _print_table(rows: Iterator[Sequence[str]]) -> None:
    """Two columns of text, then any of numbers."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(name, justify="left" if i < 2 else "right", max_width=None if i else 12)
        for i, name in enumerate(next(rows))
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    print()
    Console(width=100, highlight=False, markup=False).print(table)


def inspect(weights: str, /, *, size: str = "1920x1080", as_json: options.Json = False) -> None:
    """Show what a file of weights holds: container, network, hashes and the weight map.

    Args:
        weights: A shipped model's name; a Relume .safetensors file; nvngx_dlssnr.dll (add :71 or
            :31 to choose a network) or a resource cut from it; an OpenDLSS-NR folder; MLX-DLSS's
            packed or logical file, or its package; or a DLSS5-Pytorch checkpoint. Or an upscaler's
            name or file.
        size: The frame size for which grids and work are given.
    """
    from relume.models.report import describe

    frame = parse_size(size)
    report = describe(open_container(weights), frame)
    if report["container"] == "relume-upscaler":
        facts, tables = _upscaler_facts(report), [_stage_rows(report)]
    else:
        facts, tables = _facts(report), [_block_rows(report), _shape_rows(report)]
    if as_json:
        print(json.dumps(report))
        return
    credits = textwrap.shorten(report["credits"], 86, placeholder=" ... (all in --json)")
    for label, text in [*facts, *[("Credits", credits)] * bool(credits)]:
        print(f"{label:<12} {printable(text)}")
    for rows in tables:
        _print_table(rows)
