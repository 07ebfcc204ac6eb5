"""The host as a device type."""
