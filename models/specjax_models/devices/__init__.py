"""This package chooses where and how a model runs: meshes, back ends and the CPU kernels."""
