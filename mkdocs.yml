site_name: nested-q
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/typed]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
            docstring_options: { warnings: false }
nav:
  - index.md
  - Using it:
      - data.md
      - files.md
      - model.md
      - approximators.md
      - uncertainty.md
      - policies.md
      - comparing.md
      - evaluation.md
      - plots.md
      - dynamics.md
  - Studies:
      - clinical.md
      - cartpole.md
      - environments.md
      - performance.md
  - Reference:
      - command-line.md
      - api.md
      - model-file.md
      - writing-an-approximator.md
