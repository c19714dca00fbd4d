"""The one decoding path: `translate`, `evaluate`, the pipeline and synthetic training data all use it."""
