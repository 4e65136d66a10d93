"""This package holds `generate`, `stream` and `rollout`, and their results."""
