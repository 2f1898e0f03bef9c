"""Fills in the template. Everything from the user's files is escaped there."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from halfconv import __version__
from halfconv.conversion import Conversion
from halfconv.page import charts
from halfconv.page.kernels import view_of
from halfconv.page.listing import Stretch, lines_of, side_by_side
from halfconv.plan import Options
from halfconv.units import quantity


def page(
    conversions: Sequence[Conversion],
    tuning: Mapping[str, Any] | None = None,
    check: Mapping[str, Any] | None = None,
) -> bytes:
    """`tuning` and `check` are as in those commands' JSON."""
    environment = Environment(
        loader=PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quantity": quantity, "basename": os.path.basename}
    options = conversions[0].options if conversions else Options()
    views = [view_of(attempt, one.options) for one in conversions for attempt in one.attempts]
    text = environment.get_template("page.html").render(
        version=__version__,
        names=[source.path for one in conversions for source in one.sources],
        options=options,
        views=views,
        has_host_code=any(
            b"<<<" in text.code for one in conversions for unit in one.units for text in unit.texts.values()
        ),
        buffers=[buffer for one in conversions for buffer in one.buffers],
        files=[pair for one in conversions for pair in _files(one)],
        diagnostics=[diagnostic for one in conversions for diagnostic in one.diagnostics],
        roofline=charts.roofline(views, options.profile.hardware),
        tuning=tuning,
        trade_off=tuning and charts.trade_off(tuning),
        check=check,
        charts=charts,
    )
    return text.encode(errors="replace")


def _files(conversion: Conversion) -> list[tuple[str, list[Stretch]]]:
    tree, found = conversion.tree(), []
    for path, content in tree.files.items():
        if content != (original := tree.originals[path].content):
            before, after = (lines_of(one.decode("utf-8-sig", "replace")) for one in (original, content))
            found.append((path, side_by_side(before, after, folds=True)))
    return found
