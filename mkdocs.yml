site_name: torchkeel
site_dir: build/site
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
exclude_docs: |
  __pycache__/
  examples/**/*.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: false
            members_order: __all__
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - comparison.md
  - debuginfo: [torchkeel-run.md, debuginfo-status.md, debuginfo.md]
  - state: [state.md, state-trainers.md, state-streams.md, state-checkpoints.md]
  - contract: [contract-watch.md, contract-audit.md, contract.md]
  - roles: [roles.md, roles-packaging.md, roles-clusters.md, roles-jobs.md]
  - rpc: [rpc.md, rpc-training.md, rpc-migration.md, rpc-backends.md, rpc-internals.md]
  - The project: [architecture.md, benchmarks.md, limits.md, contributing.md]
  - API: [api/state.md, api/rpc.md, api/debuginfo.md, api/contract.md, api/roles.md]
