"""This package holds manifests, saved states and transactions."""
