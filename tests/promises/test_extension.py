"""The layers, and a callback's `run`. After adding to them, run `python -m tests.promises.test_extension`."""

from pathlib import Path

from scripts.document_api import list_parameters, public_objects

FILE = Path(__file__).with_name("extension.txt")


def promises():
    objects = public_objects()
    lines = []
    for name, value in (objects["A model"] | objects["A run"] | objects["`jaxlm.nn`"]).items():
        lines += [name, *(f"{name} #{place} {x}" for place, x in enumerate(list_parameters(value) or ()))]
    return set(lines)


def test_what_own_code_is_written_against_is_what_was_promised():
    assert promises() == set(FILE.read_text().splitlines())


if __name__ == "__main__":  # it only adds: a released line never goes
    FILE.write_text("\n".join(sorted({*FILE.read_text().splitlines(), *promises()})) + "\n")
