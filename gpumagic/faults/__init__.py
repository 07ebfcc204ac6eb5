"""From a failure to its report: marks, blame, explanations and checks."""
