"""Model bundles: files, manifest, registry and migrations."""
