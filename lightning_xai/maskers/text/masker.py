"""Texts, as strings or token ids, whose parts are words."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.special import comb
from torch import Tensor

from lightning_xai.maskers.base import Masker, Masks, Parts
from lightning_xai.maskers.rules import KeptParts, Rules
from lightning_xai.maskers.text.tokens import token_ends
from lightning_xai.maskers.text.words import Words, find_words
from lightning_xai.model.batching import choose_batch_size
from lightning_xai.model.predictor import P
from lightning_xai.records.columns import to_numpy
from lightning_xai.records.names import check_choice

Replace = Callable[[list[str], list[bool], np.random.Generator], Sequence[str]]

_RANDOM_FILLS = 16


class TextMasker(Masker):
    """Hides whole words of strings, or of rows of token ids. Punctuation, padding and special tokens stay.

    Args:
        tokenizer: A Hugging Face tokenizer, needed for token ids. With it, a Hugging Face model can be
            explained as it is: strings are tokenised, and the attention mask is made.
        fill: What a hidden word becomes: `"delete"`; `"mask"` or `"unknown"`, the tokenizer's token or else
            `[MASK]` or `UNK`; or `fill(words, kept, generator)`, which returns all the words of one text with
            those that are not kept replaced.
        words: A regular expression that matches a word, or a function from a text to its words.
        repeats: `"together"` makes one part of all occurrences of a word; `"apart"` makes one of each.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        fill: str | Replace = "delete",
        *,
        words: Words = None,
        repeats: str = "together",
    ) -> None:
        if not callable(fill):
            check_choice("fill", fill, ("delete", "mask", "unknown"))
        check_choice("repeats", repeats, ("together", "apart"))
        self.tokenizer, self.fill, self.words, self.repeats = tokenizer, fill, words, repeats
        self.filler = {"mask": "[MASK]", "unknown": "UNK"}.get(str(fill), "")
        if tokenizer is not None and self.filler:
            self.filler = tokenizer.mask_token if fill == "mask" else tokenizer.unk_token
            if self.filler is None:
                raise ValueError(f"This tokenizer has no {fill} token. Use fill='delete'.")

    def split(self, inputs: Any) -> list[Parts]:
        if all(isinstance(text, str) for text in inputs) and not isinstance(inputs, str):
            return [TextParts(str(text), self) for text in inputs]
        if not all(getattr(row, "ndim", 0) == 1 and to_numpy(row).dtype.kind in "iu" for row in inputs):
            raise TypeError("`inputs` must be a list of strings or a matrix of token ids for a TextMasker.")
        if self.tokenizer is None:
            raise ValueError("Token ids need their tokenizer to find the words: TextMasker(tokenizer).")
        return [TokenParts(row, self) for row in inputs]

    def adapt(self, model: P) -> P:
        call, module = model.call, model.module
        if self.tokenizer is None or module is None or call is not module:
            return model
        if not {"input_ids", "attention_mask"} <= set(inspect.signature(module.forward).parameters):
            return model
        device = None if (weight := model.weight) is None else weight.device

        def with_mask(inputs: Any) -> Any:
            if isinstance(inputs, Tensor):
                return call(input_ids=inputs, attention_mask=(inputs != _padding(self.tokenizer)).long())
            return call(
                **self.tokenizer(inputs, padding=True, truncation=True, return_tensors="pt").to(device)
            )

        return replace(model, call=with_mask)


def _padding(tokenizer: Any) -> int:
    return -1 if tokenizer.pad_token_id is None else int(tokenizer.pad_token_id)


class TextParts(Parts):
    """The words of one text.

    Attributes:
        pieces: The text cut so that the odd pieces are its words.
        owners: The part of each word.
    """

    batch_size, num_samples, budget = 512, 5000, 20_000
    _replacements: np.ndarray | None = None

    def __init__(self, text: str, masker: TextMasker) -> None:
        cuts = [0, *(end for span in find_words(text, masker.words) for end in span), len(text)]
        self.pieces = [text[start:stop] for start, stop in pairwise(cuts)]
        words, self._masker, self.random = self.pieces[1::2], masker, callable(masker.fill)
        self.names = words if masker.repeats == "apart" else list(dict.fromkeys(words))
        self.fills = _RANDOM_FILLS if self.random else 1
        places = {name: index for index, name in enumerate(self.names)}
        self.owners = (
            np.arange(len(words)) if self.names is words else np.array([places[w] for w in words], int)
        )

    def masks(self, count: int, width: float | None, generator: np.random.Generator) -> Masks:
        """Hide from one word to all, each number as often as it weighs, so that no query goes for nothing."""
        closeness = self.closeness(~np.tri(len(self), dtype=bool), width) + 1e-300
        hidden = generator.choice(len(self), count, p=closeness / closeness.sum())
        keys = generator.random((count, len(self)))
        return Masks(keys > np.sort(keys)[np.arange(count), hidden, None], np.full(count, closeness.mean()))

    def chances(self, masks: np.ndarray) -> np.ndarray:
        return np.asarray(~masks.all(1) / comb(len(self), masks.sum(1)) / len(self))

    def replacing(self, words: Sequence[str]) -> "TextParts":
        """Return it with hidden words replaced by one of `words`, named by a neighbour's last entry."""
        parts = copy.copy(self)
        parts._replacements, parts.random = np.array(words, object), True
        return parts

    def _words(self, neighbours: np.ndarray) -> np.ndarray:
        """Return the words that each neighbour has, with a filler for those that are hidden."""
        kept, words = neighbours[:, self.owners].astype(bool), self.pieces[1::2]
        if self._replacements is not None:
            return np.where(kept, np.array(words, object), self._replacements[neighbours[:, -1:]])
        if not callable(fill := self._masker.fill):
            return np.where(kept, np.array(words, object), np.array(self._masker.filler, object))
        rows = [
            list(fill(list(words), mask, np.random.default_rng(seed)))
            for mask, seed in zip(kept.tolist(), neighbours[:, -1], strict=True)
        ]
        if any(len(row) != len(words) for row in rows):
            raise ValueError(
                f"`fill` must return a word for each of the {len(words)} words that it is given."
            )
        return np.where(kept, np.array(words, object), np.array(rows, object).reshape(kept.shape))

    def in_words(self, neighbour: np.ndarray) -> str:
        """Return a batch of one neighbour as people read it."""
        return " ".join(self._texts(neighbour)[0].split())

    def build(self, neighbours: np.ndarray) -> Any:
        return self._texts(neighbours)

    def _texts(self, neighbours: np.ndarray) -> list[str]:
        pieces = np.tile(np.array(self.pieces, object), (len(neighbours), 1))
        pieces[:, 1::2] = self._words(neighbours)
        return list(map("".join, pieces.tolist()))

    def rules(self) -> Rules:
        return KeptParts(self.names, self._found_in)

    def _found_in(self, parts: list[int], inputs: Any) -> np.ndarray:
        wanted = {self.names[index] for index in parts}
        return np.array([wanted <= set(other.names) for other in self._masker.split(inputs)])


class TokenParts(TextParts):
    """The words of one row of token ids."""

    def __init__(self, row: Any, masker: TextMasker) -> None:
        tokenizer, self._like, self._ids = masker.tokenizer, row[:0], to_numpy(row).copy()
        special = set(tokenizer.all_special_ids) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
        content = np.flatnonzero(~np.isin(self._ids, list(special)))
        tokens = tokenizer.convert_ids_to_tokens(self._ids[content].tolist())
        for gap in np.flatnonzero(np.diff(content) > 1)[::-1]:  # a separator ends a word
            tokens[gap] += " "
        super().__init__(tokenizer.convert_tokens_to_string(tokens), masker)
        # A token belongs to the word in which it ends.
        ends = token_ends(tokens, tokenizer.convert_tokens_to_string)
        piece = np.searchsorted(np.cumsum([len(piece) for piece in self.pieces]), ends)
        inside = (piece % 2 == 1) & (piece < len(self.pieces))
        self._word = np.full(len(self._ids), -1)
        self._word[content[inside]] = piece[inside] // 2
        self.batch_size = choose_batch_size(torch.as_tensor(row)[None], None)

    def _rows(self, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbours' ids, and the position in the sample that each token came from, or -1."""
        tokenizer, length = self._masker.tokenizer, len(self._ids)
        hidden = (self._word >= 0) & (neighbours[:, np.append(self.owners, 0)[self._word]] == 0)
        if self._masker.filler and not self.random:
            ids = np.where(hidden, tokenizer.convert_tokens_to_ids(self._masker.filler), self._ids)
            return ids, np.broadcast_to(np.arange(length), ids.shape)
        if (padding := _padding(tokenizer)) < 0:
            raise ValueError(
                "To delete or replace words the tokenizer needs a `pad_token`. Set it, or `fill`."
            )
        real, starts = self._ids != padding, np.diff(self._word, prepend=-1) != 0
        rows = []
        for words, gone in zip(self._words(neighbours), hidden, strict=True):
            kept, tokens = np.flatnonzero(real & ~gone), []
            for position in np.flatnonzero(gone & starts) if self.random else ():
                lead = " " * self.pieces[2 * self._word[position]].endswith(" ")
                new = tokenizer.encode(lead + words[self._word[position]], add_special_tokens=False)
                tokens += [(position, token) for token in new]
            row = np.vstack([np.column_stack([kept, self._ids[kept]]), np.array(tokens, int).reshape(-1, 2)])
            rows.append(row[np.argsort(row[:, 0], kind="stable")])
        padded = np.tile([-1, padding], (len(rows), max([length, *map(len, rows)]), 1))
        for target, row in zip(padded, rows, strict=True):
            start = len(target) - len(row) if tokenizer.padding_side == "left" else 0
            target[start : start + len(row)] = row
        return padded[..., 1], padded[..., 0]

    def _like_the_sample(self, ids: np.ndarray) -> Any:
        return self._like.new_tensor(ids) if isinstance(self._like, Tensor) else ids.astype(self._ids.dtype)

    def build(self, neighbours: np.ndarray) -> Any:
        return self._like_the_sample(self._rows(neighbours)[0])

    def bind(self, model: P, neighbours: np.ndarray) -> tuple[P, Any]:
        """Move the attention mask, and whatever else has a value per token, along with the tokens."""
        ids, sources = self._rows(neighbours)

        def moved(extra: Any) -> Any:
            if not isinstance(extra, Tensor) or extra.shape != (1, len(self._ids)):
                return extra
            index = torch.tensor(sources, device=extra.device)
            return extra[0, index].masked_fill(index < 0, 0)

        return replace(model, extras=tuple(map(moved, model.extras))), self._like_the_sample(ids)

    def pool(self, values: np.ndarray) -> np.ndarray:
        largest = np.zeros(len(self))
        np.maximum.at(largest, self.owners[self._word[self._word >= 0]], values[self._word >= 0])
        return largest
