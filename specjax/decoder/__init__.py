"""This package assembles a target and its plug-ins into a `Decoder`."""
