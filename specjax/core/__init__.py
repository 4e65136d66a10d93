"""This package defines the data that drafters, rules and controllers see."""
