"""This package reads, writes and makes a model's weights."""
