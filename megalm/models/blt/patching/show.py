"""A text with its patch boundaries."""

import codecs

import numpy as np

from megalm.data.tokenizers.base import ByteTokenizer
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.rules import finished_lengths


def marked_text(online: OnlinePatcher, text: str) -> str:
    """With `|` between the patches. A character that a boundary cuts is shown as its bytes."""
    tokenizer = ByteTokenizer()
    ids = np.array([tokenizer.BOS, *tokenizer.encode([text])[0], tokenizer.EOS])
    lengths = finished_lengths(online.ends(ids))
    shown = []
    for patch in np.split(ids, np.cumsum(lengths)[:-1]):
        content = bytes((patch[patch >= tokenizer.FIRST_BYTE] - tokenizer.FIRST_BYTE).tolist())
        part = codecs.decode(content, errors="backslashreplace").replace("|", r"\x7c")
        shown.append("".join(c if c.isprintable() else repr(c)[1:-1] for c in part))
    shown[0], shown[-1] = "<start>" + shown[0], shown[-1] + "<end>" if len(shown) > 1 else ""
    summary = f"{len(lengths)} patches of {len(ids) / len(lengths):.2f} bytes on average"
    return f"{'|'.join(shown)}\n{summary}"
