"""Checks of a launch before it is made: limits, signatures and arguments."""
