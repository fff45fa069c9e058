site_name: rtkernels
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
strict: true
hooks: [scripts/mkdocs_hooks.py]

# Paths start at the repository's root. A page of docs/ that is not listed here appears under "More".
nav:
  - Home: README.md
  - docs/install.md
  - Your own CUDA:
      - docs/cuda-on-the-cpu.md
      - docs/extensions.md
      - docs/lab.md
  - Operators:
      - docs/operators.md
      - docs/sample.md
      - docs/deformable-convolution.md
      - docs/boxes.md
      - docs/polygons.md
  - Existing models:
      - docs/projects.md
      - docs/cpu-mode.md
      - docs/mmcv.md
  - Outside PyTorch:
      - docs/onnx.md
      - docs/jax.md
      - docs/ext.md
  - Speed:
      - docs/benchmarks.md
      - docs/tuning.md
  - Reference:
      - docs/api.md
      - docs/limits.md
      - docs/process-wide-effects.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/translator.md

validation:
  nav: {omitted_files: ignore}
  links: {not_found: warn, anchors: warn, absolute_links: warn, unrecognized_links: warn}

theme: {name: mkdocs, navigation_depth: 3}

markdown_extensions:
  - pymdownx.highlight: {use_pygments: false}  # the theme does it
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, and never imported
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
