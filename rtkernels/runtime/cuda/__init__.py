"""CUDA source: assembling it, compiling it with NVRTC, and launching it on a GPU."""
