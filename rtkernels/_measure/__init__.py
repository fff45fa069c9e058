"""Workloads, timing and verification, shared by the command line and the lab."""
