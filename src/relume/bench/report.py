"""Timings as tables for a terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from relume.bench.profile import Stage
from relume.bench.timing import Product, Timing


def _table(words: tuple[str, ...], figures: tuple[str, ...], title: str = "") -> Table:
    columns = [Column(name, justify="right") for name in figures]
    return Table(*words, *columns, box=None, title=Text(title), title_justify="left")


def _show(table: Table) -> None:
    Console(width=110).print(table)


def _rate(gmacs: float | None, product: Product) -> tuple[str, str]:
    return ("", "") if gmacs is None else (f"{gmacs:.0f}", f"{gmacs / product.gmacs:.0%}")


def show_timings(timings: list[Timing], product: Product) -> None:
    table = _table(("Model", "Engine", "Size"), ("Seconds", "GMAC/s", "Share", "Peak MB"))
    for t in timings:
        memory = f"{t.peak_megabytes:.0f}" if t.peak_megabytes else "unknown"
        figures = f"{t.seconds:.3f}", *_rate(t.gmacs, product), memory
        table.add_row(Text(f"{t.model}, {t.precision}"), t.backend, t.size, *figures)
    _show(table)


def show_profile(title: str, stages: list[Stage], product: Product) -> None:
    table = _table(("Stage", "Blocks"), ("ms", "Of the network", "GMAC/s", "Share"), title)
    network = sum(stage.seconds for stage in stages if stage.blocks)
    for stage in stages:
        times = f"{1000 * stage.seconds:.1f}", f"{stage.seconds / network:.1%}"
        table.add_row(stage.name, stage.blocks, *times, *_rate(stage.gmacs, product))
    print()
    _show(table)
