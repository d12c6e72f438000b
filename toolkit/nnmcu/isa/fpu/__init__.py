"""Microkernels for the scalar floating-point unit, which several instruction sets may have.

Each routine comes with a twin in C, for a build that leaves the FPU out.
"""
