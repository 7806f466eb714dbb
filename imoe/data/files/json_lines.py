"""The earlier names of what is in ``records``."""

# ruff: noqa: F401, ANN001, ANN201
from imoe.data.files.records import check_characters, read_json, read_records, suffix_of
from imoe.data.files.records import holds_records as is_json_lines


def read_objects(path, lines, text_key, convert):
    return read_records(path, [text_key], convert)
