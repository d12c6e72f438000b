"""Estimated cycles: the code that ran, played on the core's timing model behind its memories."""
