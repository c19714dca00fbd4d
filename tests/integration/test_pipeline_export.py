"""The pipeline export, which carries a copy of our decoding code."""

import ast
import sys

from hf_zeroshot.shipping.pipeline_export import pipeline_sources


def test_the_copied_modules_need_only_what_transformers_brings():
    imported = set()
    for source in pipeline_sources().values():
        body = ast.parse(source).body
        imported |= {node.module for node in body if isinstance(node, ast.ImportFrom) and not node.level}
        imported |= {alias.name for node in body if isinstance(node, ast.Import) for alias in node.names}
    libraries = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert libraries == {"torch", "transformers", "regex", "numpy"}
