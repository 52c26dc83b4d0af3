"""Size-limited YAML parsing that records the line number of each key.

Scalars stay strings until the schema converts them, so `1e-3` can be a number while a cell type named `no` or `010`
keeps its name.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from spatialdeconv.errors import UsageError

MAX_FILE_BYTES = 2_000_000
# The following limits apply after alias expansion.
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 10_000_000

# Indentation, and the space after a key or a list marker, in which text copied from a web page has U+00A0.
_SEPARATOR_PATTERN = re.compile(rb"(?m)^(?:[ -]|\xc2\xa0)*(?:[\w.-]+:(?: |\xc2\xa0)+)?")

type KeyPath = tuple[str | int, ...]


def read_yaml(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Return the document as dictionaries, lists and strings, and the 1-based line number of each key path."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path}: exceeds the config size limit of {MAX_FILE_BYTES:,} bytes. Check the path.")
        content = _SEPARATOR_PATTERN.sub(lambda match: match[0].replace(b"\xc2\xa0", b" "), content)
        # The composer is recursive, so the depth is first validated on the flat event stream.
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _validate_depth(path, depth)
        root = yaml.compose(content, yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config ({error.strerror}). Check the path after -c.") from error
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UsageError(f"{path}: not valid YAML: {detail}. Indent with spaces and save it as UTF-8.") from error
    converter = _NodeConverter(path)
    return (None if root is None else converter.convert_node(root, ())), converter.line_numbers


def _validate_depth(path: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{path}: nested more than {MAX_DEPTH} levels deep. Remove the nesting or recursive alias.")


class _NodeConverter:
    """Converts YAML nodes to Python values, and counts an aliased node once per use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line_numbers: dict[KeyPath, int] = {}
        self.character_count = 0

    def convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self.line_numbers.setdefault(key_path, node.start_mark.line + 1)
        _validate_depth(self.path, len(key_path))
        self.character_count += sum(len(text) for text in (*key_path[-1:], node.value) if isinstance(text, str))
        if len(self.line_numbers) > MAX_VALUES or self.character_count > MAX_CHARACTERS:
            raise UsageError(
                f"{self.path}: expands to more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. "
                "Remove repeated aliases, or move long lists to a separate file."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in ("", "~", "null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            line_number = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{self.path}, line {line_number}: a key must be a scalar, not a {key.id}.")
            if key.value in mapping:
                raise UsageError(f"{self.path}, line {line_number}: duplicate key {key.value!r}. Remove or rename one.")
            self.line_numbers[*key_path, key.value] = line_number
            mapping[key.value] = self.convert_node(value, (*key_path, key.value))
        merged = mapping.pop("<<", [])  # the YAML merge key
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise UsageError(f"{self.path}, line {self.line_numbers[key_path]}: `<<` must refer to a mapping.")
            mapping = defaults | mapping
        return mapping
