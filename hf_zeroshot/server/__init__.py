"""Serves one model over HTTP, with LibreTranslate's API."""
