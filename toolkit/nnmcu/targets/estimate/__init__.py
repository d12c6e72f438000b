"""Estimated cycles: Arm's instruction timings, and the stalls of the board's flash."""
