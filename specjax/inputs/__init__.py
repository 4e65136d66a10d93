"""This package checks prompts, keywords and prompt files on the host."""
