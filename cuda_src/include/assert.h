// NVRTC has this built in.
