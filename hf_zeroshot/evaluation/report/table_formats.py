"""Tables as Markdown and LaTeX, with users' text kept as text."""

import re

from hf_zeroshot.evaluation.comparison import BETTER, WORSE
from hf_zeroshot.evaluation.tables import Table, printable

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "–": "--", "±": r"$\pm$", "×": r"$\times$"},
    **{"→": r"$\rightarrow$", WORSE: r"$\downarrow$", BETTER: r"$\uparrow$"},
}


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def markdown_table(table: Table) -> str:
    rule = ["---"] * table.text_columns + ["---:"] * (len(table.headers) - table.text_columns)
    rows = [list(map(markdown_text, table.headers)), rule, *(list(map(markdown_text, row)) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def latex_table(table: Table, caption: str) -> str:
    """Writes a table for LaTeX's booktabs package."""
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.headers, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    return "\n".join(
        [
            r"\begin{table*}\centering\small",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            rf"\caption{{{_latex_text(caption)}}}",
            r"\end{table*}",
        ]
    )
