"""Write methods.md from the registry: python docs/methods_page.py"""

import itertools
from pathlib import Path

from unalike.study.catalogue import listing

PAGE = Path(__file__).with_name("methods.md")
HEAD = """# Methods

`unalike explain NAME` gives a method's whole rule, its options, what it needs and what it sends.
Join methods with `+`. A pair that cannot work together is refused before training, with a remedy.

Two kinds of pair run with a gap. Under `scaffold` or `feddf`, a robust rule guards the model but
not the variates or the teachers; nor does it guard the rows, statistics and generators that data
augmentation draws on. Under `dp-fedavg+secagg`, ε does not cover whether a round reached the
threshold.

*Basis* says what a rule was checked against: the code of the repository named, the paper itself,
the paper as recalled, or an outline of it, in which case the details are this project's own. This
page is written by `docs/methods_page.py`.
"""


def page():
    lines = [HEAD]
    for family, items in itertools.groupby(listing("methods"), lambda item: item["family"]):
        lines += [
            f"## {family.capitalize()}",
            "",
            "| Name | Rule | Paper | Basis |",
            "|---" * 4 + "|",
        ]
        lines += [
            f"| `{i['name']}` | {i['summary']} | {i['paper']} | {i['basis']} |" for i in items
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
