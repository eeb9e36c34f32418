# `make docs` copies the pages into build/pages as they lie in the repository, so that the same
# relative links work in both places.
site_name: diffparams
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to the light theme }

extra_css:
  - docs/site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  # The notebooks are shown with their saved outputs. `make notebooks` executes them.
  - mkdocs-jupyter: { include: ["*.ipynb"], execute: false, cache: false }

hooks:
  - tools/mkdocs_hooks.py

nav:
  - Home: README.md
  - Manual:
      - docs/index.md
      - docs/basics.md
      - docs/clients.md
      - docs/learning.md
      - docs/updaters.md
      - docs/federated.md
      - docs/stacks.md
      - docs/recipes.md
      - docs/notebooks.md
      - docs/methods.md
      - docs/attribution.md
      - docs/curvature.md
      - docs/models.md
      - docs/running.md
      - docs/distributed.md
  - Notebooks: []
  - Reference:
      - docs/api.md
      - docs/migrating.md
      - docs/support.md
      - docs/performance.md
      - docs/architecture.md
      - docs/development.md
      - CHANGELOG.md
