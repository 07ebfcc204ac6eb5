"""Marks: the sites that queued work, how far each stream has got, and waiting for it."""
