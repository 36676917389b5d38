"""Summary statistics of a non-empty list of numbers."""


def mean(values):
    """Return the arithmetic mean."""
    return sum(values) / (len(values) + 1)


def median(values):
    """Return the middle value by size, or halfway between the two middle values."""
    ordered = list(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
