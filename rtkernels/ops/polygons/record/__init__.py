"""The records of the operators on quadrilaterals and point sets."""
