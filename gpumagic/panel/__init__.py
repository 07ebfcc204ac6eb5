"""The live panel. Only `dashboard` imports a widget package."""
