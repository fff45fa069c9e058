"""Private: each operator's record, and the verifier and timer that read the records."""
