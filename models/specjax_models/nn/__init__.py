"""This package holds the layers, the K/V cache and their tensor parallelism."""
