"""Watched calls: launches and operations that get marks of their own, and a Python stack."""
