"""A spec as text and as HTML."""

from collections.abc import Iterator
from html import escape

from ftorch_dask._spec.arguments import Const, EntryList
from ftorch_dask._spec.entries import Group, members, tensor_axes
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var


def as_text(spec: Spec, model: str) -> str:
    lines = [f"<Parameterization {spec.name!r}>", f"Model:   {model}"]
    for title, side in (("Inputs:", spec.inputs), ("Outputs:", spec.outputs)):
        lines.append(title)
        for heading, variables in _arguments(side, spec):
            lines += [f"    {heading}", *(f"        {var!r}" for var in variables)]
    return "\n".join(lines + [f"{key + ':':8} {value}" for key, value in _settings(spec).items()])


def as_html(spec: Spec, model: str) -> str:
    def row(*cells: str, tag: str = "td", span: int = 1) -> str:
        start = f"<{tag} colspan='{span}' style='text-align: left'>"
        return f"<tr>{''.join(f'{start}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = [row(f"Parameterization {spec.name!r}", tag="th", span=5)]
    rows.append(row(f"Model: {model}", span=5))
    for title, side in (("Inputs", spec.inputs), ("Outputs", spec.outputs)):
        rows.append(row(title, "Variable", "Core dims", "Units", "Settings", tag="th"))
        for heading, variables in _arguments(side, spec):
            rows += [] if variables else [row(heading, span=5)]
            for number, var in enumerate(variables):
                settings = [f"{key}={x}" for key, x in var.settings().items() if key != "units"]
                cells = var.name, ", ".join(var.dims), str(var.units or ""), ", ".join(settings)
                rows.append(row("" if number else heading, *cells))
    rows += [row(f"{key}: {value}", span=5) for key, value in _settings(spec).items()]
    # Jupyter would otherwise typeset text between two dollar signs.
    return f"<table class='tex2jax_ignore mathjax_ignore'>{''.join(rows)}</table>"


def _arguments(side: EntryList, spec: Spec) -> Iterator[tuple[str, tuple[Var, ...]]]:
    """Yield a heading for each of the model's arguments or results, with its variables."""
    for place, item in side.signature.items.items():
        key = "{}[{}]".format(*place) if isinstance(place, tuple) else place
        if isinstance(item, Const):
            yield f"{key}: {item!r}", ()
            continue
        entry = side.entries[item]
        names = tensor_axes(entry, spec.halo)
        axes = [names[axis] for axis in entry.permute_dims or range(len(names))]
        flat = entry.flat.items() if isinstance(entry, Group) else ()
        scaling = "".join(f", {role}=<{values.size} values>" for role, values in flat)
        yield f"{key}: ({', '.join(axes)}){scaling}", members(entry)


def _settings(spec: Spec) -> dict[str, object]:
    settings = {
        "Sizes": {dim: n for dim, (n, _) in spec.declared_sizes().items()},
        "Coords": list(spec.coords),
        "Missing": spec.missing,
        "Halo": spec.halo,
        "Align": spec.align != 1 and spec.align,
        "Scale": spec.scale != 1 and spec.scale,
        "Vectors": spec.vectors is not None and str(list(spec.vectors)),
        "Fixed batch": spec.fixed_batch,
        "State": spec.state,
        "Keep dropout": spec.keep_dropout,
    }
    return {key: value for key, value in settings.items() if value}
