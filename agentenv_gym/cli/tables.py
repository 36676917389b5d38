"""Plain tables for the commands that list things."""

from collections.abc import Mapping, Sequence


def print_table(rows: Sequence[Mapping[str, object]], if_empty: str = "") -> None:
    """Print a line for each row, however long, so that other programs can read it."""
    if not rows:
        print(if_empty)
        return
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("".join(f" {cell:{width}} " for cell, width in zip(line, widths, strict=True)))


def _cell(value: object) -> str:
    match value:
        case dict():
            return " ".join(f"{name}={text}" for name, text in value.items())
        case list():
            return " ".join(value)
        case bool():
            return "yes" if value else "no"
    return str(value)
