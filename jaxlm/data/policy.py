"""The choices about data that a run keeps for life, by the format version under which it began.

A checkpoint stores its position as a count of rows. That count only finds the same place again if the files are listed,
ordered and held out as they were. A file's content is read in one way for all runs.
"""

import dataclasses
from dataclasses import dataclass

RULES = 3
"""The format version whose `DataPolicy` a new run follows. A run stores its own as `Progress.data_rules`."""


@dataclass(frozen=True)
class DataPolicy:
    """The defaults are those of a new run."""

    skips_other_splits: bool = True
    """Whether the `test-*` files of a folder are left out when it also has `train-*` files."""
    groups_files_by_folder: bool = True
    """Whether a part contains files of one folder only."""
    max_separate_files: int = 64
    """A group of more files than this is joined into larger parts, since each part takes a few files in the cache."""
    shuffles_parts: bool = True
    """Whether the seed orders a source's parts. Otherwise they come in the order of their files' names."""
    shuffles_large_files: bool = True
    """Whether a large local file is shuffled within itself, instead of being read from its start."""
    holds_out_by_content: bool = True
    """Whether the holdout is chosen by hash. Otherwise it is the start of the text, or every nth record."""
    continues_sources: bool = True
    """Whether a source continues where it stopped when a later stage mixes it with other sources."""
    keeps_bookmarks: bool = True
    """Whether a stage that cuts or pools the same files in another way begins with what is still unread."""
    versions_cache_key: bool = True
    """Whether the token cache's key includes the format version and the section of the file."""
    is_strict: bool = True
    """Whether doubtful data is refused or skipped. Examples are masked labels, and chats that lose text.

    jaxlm 0.1 and 0.2 accepted such data and misread some files, so their runs get a warning instead, and go on.
    """


_CURRENT = DataPolicy()
_VERSION_2 = DataPolicy(
    skips_other_splits=False,
    groups_files_by_folder=False,
    max_separate_files=0,
    shuffles_large_files=False,
    holds_out_by_content=False,
    keeps_bookmarks=False,
    versions_cache_key=False,
    is_strict=False,
)
_VERSION_1 = dataclasses.replace(_VERSION_2, shuffles_parts=False, continues_sources=False)
_POLICIES = {1: _VERSION_1, 2: _VERSION_2, 3: _CURRENT}


def policy_for(rules: int) -> DataPolicy:
    return _POLICIES[rules]
