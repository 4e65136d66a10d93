"""This package holds the figures and tables of leviathan.py, grouped by what they need to run."""
