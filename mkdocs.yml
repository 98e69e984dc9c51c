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
            show_attribute_values: false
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

nav:
  - Home: index.md
  - Guides:
      - guides/collect.md
      - guides/environments.md
      - guides/evaluation.md
      - guides/serve.md
      - guides/agents.md
      - guides/tutorial.md
      - guides/watch.md
      - guides/compare.md
      - guides/verify.md
      - guides/train.md
      - guides/recipes.md
      - guides/trl.md
      - guides/trainers.md
      - guides/upstreams.md
      - guides/gpu.md
      - guides/images.md
      - guides/python.md
  - Reference:
      - reference/cli.md
      - reference/routes.md
      - reference/api.md
      - reference/glossary.md
      - reference/models.md
      - reference/sampling.md
      - reference/logits-processors.md
      - reference/python.md
      - reference/images.md
      - reference/gpu.md
      - reference/collect.md
      - reference/tasks.md
      - reference/rewards.md
      - reference/records.md
      - reference/serving.md
      - reference/multi-turn.md
      - reference/agents.md
      - reference/tool-calls.md
      - reference/weight-updates.md
      - reference/adapters.md
      - reference/upstreams.md
      - reference/gateways.md
      - reference/training.md
      - reference/trl.md
      - reference/trainers.md
      - reference/verify.md
      - reference/audit.md
      - reference/compare.md
      - reference/viewer.md
  - Design:
      - design/exactness.md
      - design/architecture.md
      - design/performance.md
      - design/reliability.md
