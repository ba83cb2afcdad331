# Zensical's settings. pages.py copies them to build/website/, where its paths start, and adds the navigation.
site_name: duplex-mcp
docs_dir: pages
site_dir: site

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [assets/extra.css]
extra_javascript: [assets/layout.js]
extra:
  polyfills: [assets/iframe-worker.js, assets/search.js]  # these load before the theme's own script

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.magiclink  # docstrings have bare URLs
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - offline  # so that the pages and their search work from the disk, with no web server
  - search
  - mkdocstrings:
      custom_templates: $TEMPLATES  # pages.py gives the full path: mkdocstrings reads a relative one from two places
      handlers:
        python:
          paths: [../../src, ../../generated]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            preload_modules: [duplex_mcp_types]
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
