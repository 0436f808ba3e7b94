"""The time from one step to the next: reading it from labels, and refusing uneven ones."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from ftorch_dask._grids.calendars import Times, later, read_times
from ftorch_dask._spec.errors import OptionError

LEEWAY = 0.02  # of a step. Hours that a file holds as float32 days are off by up to that
_DAY, _MONTH = 86400e3, 30.44 * 86400e3


class Pace(NamedTuple):
    """Steps of so many `seconds`, or else of `months`, labelled a `share` of the way into each."""

    seconds: float
    months: int = 0
    share: float = 0.0

    def moved(self, labels: xr.Variable, steps: np.ndarray) -> xr.Variable | None:
        """Move labels on by some steps, or give None if they are not times that can move so."""
        times = read_times(labels)
        if times is None or (self.months and not times.calendar):
            return None
        if not self.months:
            return later(labels, 1e3 * self.seconds * steps, times.unit)
        now = times.months()
        by = times.in_months(now + self.months * steps, self.share)
        return later(labels, by - times.in_months(now, self.share), times.unit)


def find_pace(
    dim: str, clock: Times, used: np.ndarray, dt: float | None, advancing: bool
) -> Pace | None:
    """Give the pace of the labels that are `used`, which have a row for each start.

    Steps that are `advancing` inputs need one length, but a state may also pass between months.
    """
    gaps = np.diff(used)

    def between(wrong: np.ndarray) -> str:
        start, step = np.argwhere(wrong)[0]
        return " to ".join(map(clock.text, used[start, step : step + 2]))

    if not (gaps > 0).all():
        fault = "repeats a label" if gaps[~(gaps > 0)][0] == 0 else "steps backwards"
        raise ValueError(
            f"{dim!r} {fault}, from {between(~(gaps > 0))}, and a rollout takes its steps in "
            "order. Sort the data and drop the repeats, as with sortby and drop_duplicates."
        )
    # One step alone could be a gap, so a very short run goes by all the data's labels.
    sample = clock._replace(ticks=used if gaps.shape[1] > (dt is None) else clock.ticks[None])
    if not (steps := np.sort(np.diff(sample.ticks)[np.diff(sample.ticks) > 0])).size:
        return None if dt is None else Pace(dt)
    usual = float(steps[(steps.size - 1) // 2])
    length, even = usual if dt is None else 1e3 * dt, steps[-1] - steps[0] <= 1
    monthly = _monthly(sample, usual, even)
    if monthly and dt is None and not (advancing and even):
        wrong = np.diff(clock._replace(ticks=used).months()) != monthly.months
        pace = monthly
    else:
        wrong = abs(gaps - length) > LEEWAY * length
        pace = Pace(usual / 1e3 if dt is None else dt)
    if monthly and not even and (advancing or dt is not None):
        raise ValueError(
            f"{dim!r} counts months, which differ in length, so there is no one time step dt. "
            "Only a model with state alone can step by them. For tendencies, interpolate the data "
            "to even steps, or convert it to the 360_day calendar."
        )
    if abs(length - usual) > (min(1, LEEWAY * usual) if even else LEEWAY * usual):
        raise OptionError(
            f"dt is {dt:,.10g} s, but {dim!r} has a step of {usual / 1e3:,.10g} s. Leave dt out, "
            "or select or interpolate the data to that step.",
            "dt",
        )
    if wrong.any():
        raise ValueError(
            f"{dim!r} has a gap or an uneven step, from {between(wrong)}, where its time step is "
            f"{length / 1e3:,.10g} s. Is a file missing? Fill that in, or run each part on its own."
        )
    drift = abs(used - used[:, :1] - length * np.arange(used.shape[1])).max()
    if advancing and drift > (1 if dt is None else LEEWAY * length) and not even:
        raise OptionError(
            f"The steps along {dim!r} are uneven, from {gaps.min() / 1e3:,.10g} to "
            f"{gaps.max() / 1e3:,.10g} s. If its labels are only rounded, give the true dt.",
            "dt",
        )
    return pace


def _monthly(sample: Times, usual: float, even: bool) -> Pace | None:
    """Give the pace of dates that lie at the start, middle or end of every so many months."""
    count = round(usual / _MONTH)
    if not (sample.calendar and count) or sample.calendar == "360_day":
        return None
    if np.isnan(sample.ticks).any() or abs(usual - count * _MONTH) > 3 * _DAY:
        return None
    months = sample.months()
    spread = {x: np.ptp(sample.ticks - sample.in_months(months, x)) for x in (0.0, 1.0, 0.5)}
    share = min(spread, key=spread.__getitem__)
    # Even steps of 30 days are no months, though for a while they keep near them.
    return Pace(usual / 1e3, count, share) if spread[share] <= (0 if even else _DAY) else None
