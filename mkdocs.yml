# scripts/manual builds the site from this.
site_name: ibstack
docs_dir: pages
theme: {name: readthedocs, highlightjs: false}
plugins: [search]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Overview: README.md
  - Quick start: docs/tutorial/quickstart.md
  - Common jobs:
      - docs/how-to/netcdf-to-zarr.md
      - docs/how-to/join.md
      - docs/how-to/call-a-program.md
      - docs/how-to/sweep.md
  - How to:
      - docs/how-to/own-work.md
      - docs/how-to/migration.md
      - docs/how-to/scripts.md
      - docs/how-to/watching.md
      - docs/how-to/pools.md
      - docs/how-to/report.md
      - docs/how-to/images.md
      - docs/how-to/gpu.md
      - docs/how-to/check-a-site.md
      - docs/how-to/troubleshooting.md
      - docs/how-to/administrators.md
      - docs/how-to/contributing.md
  - Reference:
      - docs/reference/cli.md
      - docs/reference/python.md
      - docs/reference/settings.md
      - docs/reference/slurmcluster.md
      - docs/reference/runs.md
      - docs/reference/dask.md
      - docs/reference/slurm.md
      - docs/reference/transport.md
      - docs/reference/glossary.md
  - Explanation:
      - docs/explanation/performance.md
      - docs/explanation/shuffle.md
      - docs/explanation/security.md
      - docs/explanation/design.md
      - docs/explanation/faq.md
  - Changelog: CHANGELOG.md
