"""Reads settings from YAML and JSON."""

import collections
import json
from pathlib import Path
from typing import Any

import yaml

from jaxlm.errors import UserError
from jaxlm.files import require_modest, too_deep

SIZE_LIMIT = 2**22


class _Loader(yaml.SafeLoader):
    """Leaves every value but null as text, for its field to convert. YAML would make `no` false, and `010` eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once_each([(str(key.value), None) for key, _ in node.value])
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_settings(path: Path) -> dict[str, Any]:
    """UTF-8, UTF-16 and UTF-32 are told apart, with or without a byte order mark."""
    kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if path.stat().st_size > SIZE_LIMIT:
            raise UserError(f"{path} is beyond the limit of {SIZE_LIMIT:,} bytes for settings. Is it the right file?")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        values = json.loads(text, object_pairs_hook=_once_each) if kind == "JSON" else _parse_yaml(text, path)
    except RecursionError:
        raise too_deep(path) from None
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Cannot read {path} as YAML{line}: {error.problem}.") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as {kind}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings by name, such as train.steps, but it holds {values!r:.60}.")
    require_modest(values, path)
    return values


def _parse_yaml(text: str, path: Path) -> object:
    """The limits are held before any value is made, as merging aliases already multiplies them."""

    def members(node: yaml.Node | None) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [inner for pair in node.value for inner in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    loader = _Loader(text)
    root = loader.get_single_node()
    require_modest(root, path, members)
    return root and loader.construct_document(root)


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    """Both parsers would let a repeated key silently replace the first."""
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. Merge the two.")
    return dict(pairs)
