"""Private: one folder per operator, with its rules, CPU kernels and CUDA launch. Knows no framework."""
