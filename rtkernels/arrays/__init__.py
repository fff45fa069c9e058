"""The binding for NumPy and CuPy arrays."""
