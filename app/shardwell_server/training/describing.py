"""What was understood of some files, for people and as JSON."""

from typing import Any

from shardwell.data.schema import Column, Schema


def as_json(schema: Schema) -> dict[str, Any]:
    slots = [
        {"name": each.slot.name, "type": _type(each, schema), "example": each.example}
        for each in schema.columns
    ]
    facts = schema.model_dump(include={"format", "description", "label", "left_out", "doubts"})
    return facts | {"slots": slots}


def as_text(schema: Schema) -> str:
    features = sum(each.slot.name != schema.label for each in schema.columns)
    rows = [
        (
            _shown(each.slot.name),
            _type(each, schema),
            f"such as {each.example!r}" * bool(each.example),
        )
        for each in schema.columns
    ]
    rows += [(_shown(name), "left out", why) for name, why in schema.left_out.items()]
    names, types = (min(32, max(len(row[n]) for row in rows)) for n in range(2))
    return "\n".join(
        [
            f"reading {schema.description}: label {schema.label or 'unknown'}, {features} features",
            *(f"  {name:{names}}  {kind:{types}}  {rest}".rstrip() for name, kind, rest in rows),
            *(f"warning: {doubt}" for doubt in schema.doubts),
        ]
    )


def on_strangers(names: list[str]) -> str:
    return f"left out, since the model was trained without them: {', '.join(map(_shown, names))}"


def on_unknown_ids(schema: Schema, names: list[str]) -> str:
    examples = {each.slot.name: each.example for each in schema.columns}
    listed = ", ".join(f"{_shown(name)} (such as {examples[name]!r})" for name in names[:30])
    return (
        f"warning: the model knows no id of these slots. Are they written as it had them? {listed}"
    )


def _type(column: Column, schema: Schema) -> str:
    if column.slot.name == schema.label:
        return "label (4 or more)" if column.reading == "rating" else "label"
    kind = "amounts" if column.slot.type == "float" else "ids"
    return kind if column.separator is None else f"lists of {kind}"


def _shown(name: str) -> str:
    return name if name and name.isprintable() else repr(name)
