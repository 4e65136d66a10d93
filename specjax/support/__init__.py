"""This package holds helpers that know nothing of decoding: checks, digests, output."""
