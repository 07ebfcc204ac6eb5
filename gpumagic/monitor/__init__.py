"""The status snapshot, and its views as text and static HTML."""
