"""Stand-ins for the extensions of deformable convolution and its relatives, a file for each project."""
