"""The kinds of check inside a kernel. Each adds its code as the walker passes a statement."""
