"""--nan: finds the PyTorch operation that first produced a NaN or an infinity."""
