"""Compares the kernel with the reference tokenizer, on texts that are made to find their differences."""

import os
import unicodedata
from types import SimpleNamespace

from tokenizers import pre_tokenizers

from vlmprep.encoding.tokens.kernel import load_kernel, steps_of
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError

EFFORT = int(os.environ.get("KERNEL_TEST_EFFORT", "1"))  # `make test-sanitizers` compares so many times the texts.

ADDED = ["<|end|>", "<|end|>x", "<|e", "d|><", "<｜é｜>", "[é]"]
BITS = [*"ab sStTdDmM''  \n\n\r\t\v\x1c\x85\xa0\u2003\u3000.,<|>019²٣Ⅷ½ſKß中文é\u0301\u0903😀\x00"]
BITS += [*'//\\"ǅʰÉЖж`{@[zZA', "'re", "'LL", "'Ve", "  ", "<0x41>", "understanding", "HTTPServer", *ADDED]


class Pair:
    """The kernel and the reference for one tokenizer."""

    def __init__(self, backend):
        added = backend.get_added_tokens_decoder()
        # transformers' own wrapper would copy the backend, which takes seconds for a large vocabulary.
        tokenizer = SimpleNamespace(backend_tokenizer=backend, added_tokens_decoder=added, unk_token_id=None)
        self.backend, self.added = backend, sorted(token.content for token in added.values())
        self.kernel, self.reference = load_kernel(self.backend), ReferenceTokenizer(tokenizer, set(self.added))
        self.strips = any(token.lstrip or token.rstrip for token in added.values())
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps_of(self.backend.pre_tokenizer))
        self._composes = {"type": "NFC"} in steps_of(self.backend.normalizer)

    def agree(self, text, spans=(), escapes=()):
        """Assert that both give the same result. Return False if the kernel leaves the text to the reference."""
        ours = self.kernel.encode(text, list(spans), list(escapes))
        if ours:
            try:
                theirs = self.reference.encode(text, list(spans), list(escapes))
            except RowError as error:
                raise AssertionError(f"only the reference refuses {text!r}, escaped at {escapes}") from error
            assert (ours[0].tolist(), ours[1]) == (theirs[0].tolist(), theirs[1]), (text, spans, escapes)
        return bool(ours)

    def must_take(self, text):
        """Tell whether the kernel may not pass over a text that has no spans and no escapes."""
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return False
        if self._is_byte_level:
            words = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
            return all(self.backend.token_to_id(byte) is not None for word, _ in words for byte in word)
        return "▁" not in text and "<unk>" not in self.reference.encoding(text).tokens

    def share_agreed(self, texts, rng):
        """Compare each text with random spans, and some with escapes. Return the share that the kernel took."""
        taken = 0
        for text in texts:
            taken += self.agree(text, random_spans(text, rng))
            starts = [at + 1 for token in self.added if len(token) > 1 and (at := text.find(token)) >= 0]
            if starts and rng.random() < 0.3:
                self.agree(text, random_spans(text, rng), sorted(set(starts)))
        return taken / len(texts)


def random_spans(text, rng):
    return [tuple(sorted(rng.sample(range(len(text) + 1), 2))) for _ in range(2 if text else 0)]


def awkward_texts(rng, count, bits=BITS):
    """Return short texts of characters and tokens at which the patterns turn, with a few long runs among them."""
    lengths = [1] * 30 + [2, 3, 8, 24, 40]
    return ["".join(bit * rng.choice(lengths) for bit in rng.choices(bits, k=rng.randrange(12))) for _ in range(count)]
