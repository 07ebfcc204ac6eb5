"""Devices, streams, guards and errors. Standard library only."""
