from nnmcu.isa.routine import Routine

__all__ = ["Routine"]
