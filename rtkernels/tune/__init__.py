"""Private: the timer, the rows of the benchmark, and the tuner of CUDA launch parameters."""
