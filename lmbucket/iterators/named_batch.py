"""A DataBatch that also lists its arrays' names and layouts, as MXNet's examples do."""

from collections.abc import Sequence
from typing import Any

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError


def _description_field(part: str, field: str) -> Any:
    """Returns a property that lists one field of each entry of `provide_data` or `provide_label`.

    `part` is "data" or "label", and `field` is "name" or "layout".
    """
    attribute = f"provide_{part}"

    def read(batch: Any) -> list[str]:
        return [getattr(description, field) for description in getattr(batch, attribute)]

    def write(batch: Any, values: Sequence[str]) -> None:
        descriptions = getattr(batch, attribute)
        if len(values) != len(descriptions):
            raise LmbucketError(f"{part} has {len(descriptions)} arrays; give each one {field}")
        changed = []
        for description, value in zip(descriptions, values, strict=True):
            name = value if field == "name" else description.name
            layout = value if field == "layout" else description.layout
            changed.append(mx.io.DataDesc(name, description.shape, description.dtype, layout))
        setattr(batch, attribute, changed)

    return property(read, write)


class NamedBatch(mx.io.DataBatch):
    data_names = _description_field("data", "name")
    data_layouts = _description_field("data", "layout")
    label_names = _description_field("label", "name")
    label_layouts = _description_field("label", "layout")
