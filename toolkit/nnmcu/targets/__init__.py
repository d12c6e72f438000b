"""Where an image runs: in the emulator, or on a board over a serial port."""

from nnmcu.targets.target import Profile, Progress, RunFailed, RunInterrupted, Target

__all__ = ["Profile", "Progress", "RunFailed", "RunInterrupted", "Target"]
