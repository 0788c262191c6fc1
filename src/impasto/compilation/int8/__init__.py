"""The kernels of int8 linear layers and convolutions."""
