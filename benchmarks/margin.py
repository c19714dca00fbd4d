"""Prints direct minus pivot over a scored run's zero-shot directions, with the paired test's interval."""

import argparse
from pathlib import Path

from hf_zeroshot.evaluation.comparison import margin_over_pivot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A folder with a results.json, whose direct translations are taken.")
    parser.add_argument("rival", type=Path, nargs="?", help="Whose pivot to take. By default, the run's own.")
    options = parser.parse_args()
    for metric, difference in margin_over_pivot(options.run, options.rival).items():
        print(f"{metric}: {difference}")


if __name__ == "__main__":
    main()
