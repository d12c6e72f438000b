"""Inner loops: instructions as objects, and for each instruction set its tile and packing."""
