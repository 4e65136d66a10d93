"""A trace is one prompt's acceptance log, as Python values, text or HTML."""
