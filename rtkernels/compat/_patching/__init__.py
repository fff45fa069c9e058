"""Moves the deformable attention of transformers, ultralytics and rfdetr onto rtkernels.

`sampling` recognises a package's sampling function and makes its replacement. `layers` puts that into one
layer, for `patch`, and `files` into a whole source file, for `install(transformers=True)`. `wrappers` knows
the objects in which ultralytics and rfdetr keep their networks.
"""
