"""The HTML report, and tables for documents."""
