"""Users write code against `jaxlm.nn`, a model and a callback's `run`, so their names and parameters must not change.

extension.txt lists them. After adding one, run `python -m tests.promises.test_extension` to add it to the list.
"""

from pathlib import Path

from scripts.document_api import list_parameters, public_objects

FILE = Path(__file__).with_name("extension.txt")


def promises():
    """One line for each name, and one for each of its parameters with its position and default."""
    objects = public_objects()
    lines = []
    for name, value in (objects["A model"] | objects["A run"] | objects["`jaxlm.nn`"]).items():
        lines.append(name)
        for position, parameter in enumerate(list_parameters(value) or ()):
            lines.append(f"{name} #{position} {parameter}")
    return set(lines)


def test_what_own_code_is_written_against_is_what_was_promised():
    assert promises() == set(FILE.read_text().splitlines())


if __name__ == "__main__":  # lines are only ever added
    FILE.write_text("\n".join(sorted({*FILE.read_text().splitlines(), *promises()})) + "\n")
