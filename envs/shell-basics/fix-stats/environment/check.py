"""Try stats.py on a few examples. Exits with 1 if any is wrong."""

import sys

import stats

EXAMPLES = [
    (stats.mean, [2, 4, 6], 4),
    (stats.mean, [1, 2], 1.5),
    (stats.median, [9, 1, 5], 5),
    (stats.median, [4, 1, 8, 2], 3),
]

failed = False
for function, values, expected in EXAMPLES:
    call = f"{function.__name__}({values})"
    result = function(values)
    if result == expected:
        print(f"ok   {call} = {result}")
    else:
        print(f"FAIL {call} = {result}, expected {expected}")
        failed = True
sys.exit(1 if failed else 0)
