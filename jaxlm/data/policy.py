"""The choices about data that a run keeps for life, by the format version under which it began.

A checkpoint stores its position as a count of rows. That count only finds the same place again if the files are listed,
divided and held out as they were. A file's content is read in one way for all runs.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataPolicy:
    """The defaults are those of a new run."""

    skips_other_splits: bool = True
    """Whether the `test-*` files of a folder are left out when it also has `train-*` files."""
    groups_files_by_folder: bool = True
    """Whether a part contains files of one folder only."""
    max_separate_files: int = 64
    """A group of more files than this is joined into larger parts, since each part takes a few files in the cache."""
    shuffles_large_files: bool = True
    """Whether a large local file is shuffled within itself, instead of being read from its start."""
    holds_out_by_content: bool = True
    """Whether the holdout is chosen by hash. Otherwise it is the start of the text, or every nth record."""
    keeps_bookmarks: bool = True
    """Whether a stage that cuts or mixes the same files in another way begins with what is still unread."""
    versions_cache_key: bool = True
    """Whether the token cache's key includes the format version and the section of the file."""
    is_strict: bool = True
    """Whether the run stops if a file gives other tokens than before, or if too many of its records are unusable.

    Releases 0.1 and 0.2 misread some files. Their runs get a warning instead, and go on with the right reading.
    """


_BEFORE_VERSION_3 = DataPolicy(
    skips_other_splits=False,
    groups_files_by_folder=False,
    max_separate_files=0,
    shuffles_large_files=False,
    holds_out_by_content=False,
    keeps_bookmarks=False,
    versions_cache_key=False,
    is_strict=False,
)
_CURRENT = DataPolicy()


def policy_for(format_version: int) -> DataPolicy:
    return _BEFORE_VERSION_3 if format_version < 3 else _CURRENT
