"""Scores, analyses, comparisons and the report."""
