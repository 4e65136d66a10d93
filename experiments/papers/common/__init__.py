"""This package holds the models, prompts, files and plotting that the papers' scripts share."""
