"""What attention and RoIAlign share: filters, and reading and writing the pixels that they pick."""
