"""Guarded grading: undoing a policy's changes to the means of grading, and keeping its work.

`preparation` learns from a task's solution and empty episode what its grader uses, and stores that
as `Evidence`. With it, `means` and `python` sort a policy's changes, `undoing` reverts those that
are means, and `grader` runs the tests under watch. docs/guarding.md describes the result.
"""
