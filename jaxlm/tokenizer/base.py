"""What jaxlm needs of a tokenizer."""

import abc
from collections.abc import Iterable
from pathlib import Path

from jaxlm.errors import UserError


class Tokenizer(abc.ABC):
    vocab_size: int
    """One more than the largest id."""
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    opening: list[int]
    """The ids that `encode` puts before every text: a start token, or nothing."""
    fingerprint: str
    """Equal for two tokenizers only if they turn documents into the same ids."""

    @property
    def end_id(self) -> int:
        """`eos_id`, for work that cannot do without one."""
        if self.eos_id is None:
            raise UserError(
                "The tokenizer has no end-of-text token to put between documents. "
                'Name one as "eos_token" in a tokenizer_config.json beside it.'
            )
        return self.eos_id

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, as transformers gives them: a special token's spelling stands for that token."""

    @abc.abstractmethod
    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, on all cores, with nothing added: a special token's spelling stays text."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, special tokens included. Ids beyond the vocabulary give nothing."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the files that both jaxlm and transformers' `AutoTokenizer` read."""
