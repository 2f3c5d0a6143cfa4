"""The operator classes against onnx's schemas: a new release of onnx shows here what is missing."""

import msgspec
import numpy as np
import onnx
import pytest

from ingest.ir.operator import attribute_fields, formal_inputs
from ingest.ops import catalog
from ingest.phases.context import NEWEST_OPSETS
from ingest.wire.values import ATTRIBUTE_FIELDS

SCHEMAS = {
    f"{schema.domain}.{schema.name}".strip("."): schema
    for schema in onnx.defs.get_all_schemas()
    if schema.domain in NEWEST_OPSETS
}
CURRENT = [name for name, schema in SCHEMAS.items() if not schema.deprecated]


def class_of(name):
    return catalog.find(SCHEMAS[name].domain, SCHEMAS[name].name)


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return (
        value.decode()
        if isinstance(value, bytes)
        else np.float32(value)
        if isinstance(value, float)
        else value
    )


def test_the_newest_opsets_are_known():
    versions = onnx.defs.C.schema_version_map()
    assert {domain: versions[domain][1] for domain in NEWEST_OPSETS} == NEWEST_OPSETS


def test_every_operator_has_a_class():
    assert [name for name in SCHEMAS if class_of(name) is None] == []


@pytest.mark.parametrize("name", CURRENT)
def test_fields_are_the_attributes(name):
    fields = {field: (kind, default) for field, kind, default in attribute_fields(class_of(name))}
    assert fields.keys() == SCHEMAS[name].attributes.keys()
    for field, attribute in SCHEMAS[name].attributes.items():
        kind, default = fields[field]
        assert kind == ATTRIBUTE_FIELDS[int(attribute.type)][0], field
        if attribute.required:
            assert default is msgspec.NODEFAULT, field
        elif attribute.default_value.type and default is not None:
            assert comparable(default) == comparable(onnx.helper.get_attribute_value(attribute.default_value))


@pytest.mark.parametrize("name", CURRENT)
def test_signatures_are_the_inputs(name):
    formals = formal_inputs(class_of(name))
    options = ["Variadic" if f.variadic else "Optional" if f.optional else "Single" for f in formals]
    assert options == [given.option.name for given in SCHEMAS[name].inputs]
