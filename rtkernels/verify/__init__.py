"""Private: the verifier, which compares an operator with its reference on the cases of its record."""
