"""The linter, which finds launches that no launch check follows. Standard library only."""
