# docs/site_hooks.py gives the site its files and its menu.
site_name: meshtwin
site_dir: build/site
use_directory_urls: false
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, benchmarks/README.md]
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host
plugins: [search]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
