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
      - Move a fine-tune in: finetuning.md
      - Speed up embeddings: embeddings.md
      - Embedding tables in production: production.md
      - Save memory: memory.md
      - Choose an optimizer: choosing.md
      - Write a rule: rules.md
      - Train on many machines: distributed.md
      - Port from another framework: porting.md
      - Use NumPy or JAX: arrays.md
  - Reference:
      - Options: options.md
      - Recipes: recipes.md
      - The rule language: rule-language.md
      - Dialects: dialects.md
      - Devices: devices.md
      - Stored formats: formats.md
      - Limits: limits.md
      - Performance: performance.md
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
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
