site_name: stepwell
site_description: Gradient-descent optimizers, written once and run as fused kernels
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/links.py]
watch: [src]

theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [site.css]

nav:
  - Home: index.md
  - Guides:
      - Switch from torch.optim: pytorch.md
      - Trainer, Accelerate and Lightning: stacks.md
      - Fine-tune a model: finetuning.md
      - Continue a run from another library: migrating.md
      - Save memory: memory.md
      - Average the weights: averaging.md
      - Port from another framework: porting.md
      - Use NumPy or JAX: arrays.md
  - Optimizers:
      - Choose an optimizer: choosing.md
      - Muon and SOAP: muon.md
      - Schedule-free AdamW: schedule-free.md
      - Write a rule: rules.md
      - Advanced rules: advanced-rules.md
  - Embedding tables:
      - Speed up embeddings: embeddings.md
      - Evict, add and remove rows: production.md
      - Sparse gradients: sparse.md
      - Tables on disk and in shared memory: table-storage.md
  - Many machines:
      - Train on many machines: distributed.md
      - Tables on many machines: distributed-tables.md
  - Reference:
      - Options: options.md
      - Limits: limits.md
      - Recipes: recipes.md
      - Differences from torch.optim: differences.md
      - Storage types and rounding: precision.md
      - Deferred tables in detail: deferred-tables.md
      - Distributed steps in detail: distributed-steps.md
      - The rule language: rule-language.md
      - Dialects: dialects.md
      - Devices: devices.md
      - Performance: performance.md
      - Measured training runs: runs.md
      - Stored formats: formats.md
      - Architecture: architecture.md
  - API reference:
      - stepwell: reference/stepwell.md
      - stepwell.torch: reference/torch.md
      - stepwell.ops: reference/ops.md
      - stepwell.optax: reference/optax.md
      - stepwell.dialects: reference/dialects.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstrings.py]
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_root_toc_entry: false
            heading_level: 3
            show_source: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
