"""What the checks find."""

import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple


class CannotCheckError(Exception):
    """A check cannot run. The message says why."""


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `Parameterization.check` found. Print it to read it.

    Parameters
    ----------
    name : str
        The parameterization's name.
    findings : tuple of (str, str)
        Pairs of a ``level`` and a ``text``. The level is "ok", "warning" or "problem".

    Examples
    --------
    >>> report = Parameterization(torch.nn.Tanh(), "u", "y").check(xr.Dataset({"v": ("x", [0.0])}))
    >>> report.ok, [finding.level for finding in report.findings]
    (False, ['problem'])
    """

    name: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether no finding is a problem. This is the report's truth value too."""
        return all(finding.level != "problem" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"Check of {self.name}: {'ok' if self.ok else 'PROBLEMS FOUND'}"]
        for level, text in self.findings:
            label = level if level == "ok" else level.upper()
            lines.append(f"  {label:8} {textwrap.indent(text, ' ' * 11).lstrip()}")
        return "\n".join(lines)
