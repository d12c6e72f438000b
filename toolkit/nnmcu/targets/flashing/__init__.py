"""The ways to program a board: the STM32 ROM bootloader, a USB drive, and SWD."""
