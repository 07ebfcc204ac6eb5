"""Who holds GPU memory."""
