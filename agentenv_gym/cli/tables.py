"""Plain tables for the commands that list things."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table


def print_table(rows: Sequence[Mapping[str, object]], if_empty: str = "") -> None:
    """Print a line for each row, however long, so that other programs can read it."""
    if not rows:
        print(if_empty)
        return
    table = Table(*rows[0], box=None)
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    Console(markup=False, width=10_000).print(table)


def _cell(value: object) -> str:
    match value:
        case dict():
            return " ".join(f"{name}={text}" for name, text in value.items())
        case list():
            return " ".join(value)
        case bool():
            return "yes" if value else "no"
    return str(value)
