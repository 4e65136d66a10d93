"""This package holds the groups of flags that several commands share."""
