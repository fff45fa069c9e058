"""One record for each public function. The cases of `splat` and `correlate` are made from `sample`'s."""
