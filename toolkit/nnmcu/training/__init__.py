"""Training as passes: from a model's graph to the graphs of inference and of a training step."""
