"""This package holds the code that several of the experiment scripts share."""
