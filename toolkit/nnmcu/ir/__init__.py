"""The graph of typed tensors, and the fixed-point arithmetic that it is defined in."""
