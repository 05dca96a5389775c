site_name: nested-q
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
hooks: [docs/mathml.py]
exclude_docs: |
  mathml.py
  __pycache__/
extra_css: [math.css]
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
  - tutorial.md
  - How-to:
      - analysis.md
      - data.md
      - files.md
      - designs.md
      - survival.md
      - history.md
      - model.md
      - approximators.md
      - hierarchical.md
      - observational.md
      - comparing.md
      - policies.md
      - verdict.md
      - evaluation.md
      - plots.md
      - dynamics.md
      - clinical.md
      - writing-an-approximator.md
  - Method:
      - method.md
      - uncertainty.md
      - cartpole.md
  - Reference:
      - command-line.md
      - api.md
      - environments.md
      - performance.md
      - model-file.md
