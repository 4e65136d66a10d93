"""This package looks after a state over time: prefill, admission, growth and the loop."""
