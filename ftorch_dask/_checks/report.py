"""What `check` found."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str


@dataclass(frozen=True, repr=False)
class Report:
    """`findings` are pairs of a level and a sentence. `ok` is False if any is a problem."""

    name: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.level != "problem" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"Check of {self.name}: {'ok' if self.ok else 'PROBLEMS FOUND'}"]
        for level, text in self.findings:
            label = level if level == "ok" else level.upper()
            lines.append(f"  {label:8} {textwrap.indent(text, ' ' * 11).lstrip()}")
        return "\n".join(lines)
