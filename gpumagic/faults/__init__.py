"""From an exception to its report: blame, evidence and history."""
