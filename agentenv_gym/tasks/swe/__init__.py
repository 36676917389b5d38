"""Repository tasks in SWE-bench's format: importing rows as task folders, and grading those."""
