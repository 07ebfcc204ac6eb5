"""Finds kernel launches that no launch check follows. Standard library only."""
