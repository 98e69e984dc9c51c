site_name: trueroll
site_description: A token-exact rollout server for reinforcement learning on language models

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so the site loads nothing from other hosts.
  navigation_depth: 2
extra_css: [site.css]

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
