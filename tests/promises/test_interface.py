from tests.promises import interface


def test_the_public_interface_is_what_was_promised():
    promised, present = set(interface.FILE.read_text().splitlines()), set(interface.promises())
    assert sorted(promised - present) == [], "this would break programs written for an earlier release"
    assert sorted(present - promised) == [], "to promise these too, run: python -m tests.promises.interface"
