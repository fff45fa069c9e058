"""The tests of released pickles, for the files that need these packages."""

import test_released_pickles as released

pytestmark = released.each_release_with("wrapped.pt")


def test_they_still_run_on_rtkernels(version):
    released.test_stored_patched_layers_still_run_on_rtkernels(version, "wrapped.pt")


def test_they_are_saved_again_under_public_names(version):
    released.test_a_new_pickle_names_no_private_module(version, "wrapped.pt")
