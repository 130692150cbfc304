from collections.abc import Sequence
from typing import Any, ClassVar

from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.framing import Framing
from megalm.family.hf_class import HfClass
from megalm.family.spec import StackSpec
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.hf.gpt2 import Gpt2
from megalm.models.gpt.hf.llama import Llama


class GptSpec(StackSpec[GptConfig]):
    config_class = GptConfig
    family = "megalm.models.gpt.family:GptFamily"
    hf_classes: ClassVar[Sequence[HfClass[Any]]] = (Gpt2(), Llama())

    def framing(self, tokenizer: Tokenizer) -> Framing:
        kind, bos = self.config.rows.start, [] if tokenizer.bos is None else [tokenizer.bos]
        start = tokenizer.template()[0] if kind == "tokenizer" else bos if kind == "bos" else []
        return Framing(tokenizer, start, self.config.max_positions)
