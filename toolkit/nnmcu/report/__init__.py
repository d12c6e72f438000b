"""The comparison of a run with its references, and its forms: terminal, JSON and HTML."""
