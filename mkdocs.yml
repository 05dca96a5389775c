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
            # The packages share these among themselves. What the reference shows must be kept.
            filters:
              - "!^_[^_]"
              - "!^(account|members|chances|completions|events|fates|times|visits|at|effect_size|bind_rows)$"
              - "!^(draws_are_of_one_policy|(linear_)?response|link_margin|refits_exactly|takes_(link|more_inputs))$"
            docstring_options: { warnings: false }
nav:
  - index.md
  - Start:
      - tutorial.md
  - Your study:
      - one-decision.md
      - stages.md
      - observational.md
      - survival.md
  - How-to:
      - analysis.md
      - verdict.md
      - data.md
      - files.md
      - model.md
      - approximators.md
      - comparing.md
      - policies.md
      - plots.md
      - evaluation.md
      - performance.md
      - writing-an-approximator.md
  - Evidence:
      - method.md
      - measurements.md
  - Reference:
      - command-line.md
      - api.md
      - model-file.md
      - environments.md
      - clinical.md
      - cartpole.md
