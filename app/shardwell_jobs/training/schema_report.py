"""Reports how the columns of data files are read, as text and as JSON."""

from typing import Any

from shardwell.data import Column, Schema

_COLUMN_WIDTH_MAX = 32
_LISTED_SLOTS_MAX = 30


def as_json(schema: Schema) -> dict[str, Any]:
    slots = [
        {"name": column.slot.name, "type": _type_name(column, schema), "example": column.example}
        for column in schema.columns
    ]
    summary = schema.model_dump(include={"format", "description", "label", "left_out", "doubts"})
    return summary | {"slots": slots}


def as_text(schema: Schema) -> str:
    """Return a heading, one aligned line per column, and the reader's warnings."""
    features = sum(column.slot.name != schema.label for column in schema.columns)
    rows = [
        (
            _printable(column.slot.name),
            _type_name(column, schema),
            f"such as {column.example!r}" if column.example else "",
        )
        for column in schema.columns
    ]
    rows += [(_printable(name), "left out", reason) for name, reason in schema.left_out.items()]
    name_width, type_width = (
        min(_COLUMN_WIDTH_MAX, max(len(row[field]) for row in rows)) for field in range(2)
    )
    return "\n".join(
        [
            f"reading {schema.description}: label {schema.label or 'unknown'}, {features} features",
            *(
                f"  {name:{name_width}}  {type_name:{type_width}}  {remark}".rstrip()
                for name, type_name, remark in rows
            ),
            *(f"warning: {warning}" for warning in schema.doubts),
        ]
    )


def unknown_columns_note(columns: list[str]) -> str:
    listed = ", ".join(map(_printable, columns))
    return f"these columns are left out, since the model was trained without them: {listed}"


def unknown_ids_warning(schema: Schema, slots: list[str]) -> str:
    examples = {column.slot.name: column.example for column in schema.columns}
    listed = ", ".join(
        f"{_printable(slot)} (such as {examples[slot]!r})" for slot in slots[:_LISTED_SLOTS_MAX]
    )
    return (
        "warning: the model knows no id in these slots, so check that their ids are formatted as "
        f"in the training data: {listed}"
    )


def _type_name(column: Column, schema: Schema) -> str:
    """Return the type that `slots` shows, also in its documented JSON.

    "amounts" are numeric features. "4 or more" says which ratings become the label 1.
    """
    if column.slot.name == schema.label:
        return "label (4 or more)" if column.reading == "rating" else "label"
    kind = "amounts" if column.slot.type == "float" else "ids"
    return kind if column.separator is None else f"lists of {kind}"


def _printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)
