"""Neural networks on Cortex-M microcontrollers."""
