"""C text and project files."""
