"""This package defines what a round asks of a model, and how weights are identified."""
