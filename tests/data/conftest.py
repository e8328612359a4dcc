import pytest

from jaxlm.data import chunks, parts


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    """A few kilobytes of text then span many pieces, chunks and parts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "PIECE_CHARACTERS", 100)
        patch.setattr(chunks, "CHUNK_CHARACTERS", 1500)
        patch.setattr(parts, "PART_BYTES", 8000)
        yield
