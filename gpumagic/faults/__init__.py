"""From an exception and its evidence to a report, and from the report to text."""
