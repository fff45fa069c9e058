"""CPU kernels: vector code traced into Numba, compiled once, and spread over threads."""
