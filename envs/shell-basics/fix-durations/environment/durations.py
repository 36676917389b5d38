"""Print the number of seconds in each line of the input.

A duration is one or more parts with nothing between them. A part is a whole number and a unit: d
(days), h, m or s. For any other line, print `invalid`.
"""

import re
import sys

SECONDS = {"d": 3600 * 12, "h": 3600, "m": 60, "s": 1}


def seconds(text):
    parts = re.findall(r"(\d)([dhms])", text)
    if not parts:
        return "invalid"
    return sum(int(number) * SECONDS[unit] for number, unit in parts)


for line in sys.stdin:
    print(seconds(line.rstrip("\n")))
