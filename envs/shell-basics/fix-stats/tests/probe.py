"""Usage: probe.py FOLDER FUNCTION. Prints the function's result for each line of numbers."""

import sys

folder, name = sys.argv[1:]
# What stats.py prints must not mix with the results.
results, sys.stdout = sys.stdout, sys.stderr
sys.path.append(folder)
function = getattr(__import__("stats"), name)
for line in sys.stdin:
    values = [float(word) if "." in word else int(word) for word in line.split()]
    print(f"{function(values):.6f}", file=results)
