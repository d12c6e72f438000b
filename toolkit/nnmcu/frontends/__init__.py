"""Feature extraction in front of a model, from a TOML file of library calls or from a model file.

A front end is an ordinary graph. It is quantised on its own, so that its features are the same
whichever model comes after it, and is then joined to the model.
"""

from nnmcu.frontends.frontend import Frontend, join, read_frontend, time_axis

__all__ = ["Frontend", "join", "read_frontend", "time_axis"]
