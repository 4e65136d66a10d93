"""This package turns a model's logits into the distribution that tokens are drawn from."""
