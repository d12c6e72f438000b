"""Loop nests, each written once. For a node, a kernel offers candidates with their costs."""
