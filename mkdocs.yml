site_name: Headrace
site_description: Input pipelines for machine learning
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server

theme:
  name: material
  font: false  # The site fetches nothing.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: /examples/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [tools/docs/example_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/docs/doctests.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - migrating.md
      - troubleshooting.md
  - Guides:
      - guides/pytorch.md
      - guides/robot-episodes.md
      - guides/online.md
      - guides/time-series.md
      - guides/images.md
      - guides/language-models.md
      - guides/many-machines.md
      - guides/extending.md
  - Reference:
      - Pipelines:
          - reference/datasets.md
          - reference/loader.md
          - reference/workers.md
          - reference/resume.md
          - reference/caching.md
          - reference/diagnosis.md
          - reference/guarantees.md
          - scaling.md
      - Frameworks:
          - reference/frameworks.md
          - reference/dataloader.md
      - Episodes and images:
          - reference/episodes.md
          - reference/images.md
          - reference/replay.md
          - reference/curating.md
      - Files:
          - reference/remote.md
          - formats/tables.md
          - formats/tfrecord.md
          - formats/webdataset.md
          - formats/tfds.md
          - formats/lerobot.md
          - formats/hdf5.md
          - formats/zarr.md
  - API:
      - api/datasets.md
      - api/loading.md
      - api/files.md
      - api/episodes.md
      - api/ext.md
  - performance.md
  - architecture.md
