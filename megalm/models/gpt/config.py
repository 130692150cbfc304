# mypy: disable-error-code="misc"
"""The `model` section of a GPT."""

from typing import Annotated, ClassVar, Literal, Self

from megalm.config import StackConfig
from megalm.config.section import RECIPE, Section

SampleKind = Literal["windows", "blocks", "documents"]


class SamplesConfig(Section):
    """The `model.rows` section: how text becomes samples, and which targets are scored."""

    training: SampleKind = "windows"
    """How text is cut into [training samples](data.md#samples): as `windows` or `blocks` of packed
    documents, or as single `documents`."""
    held_out: SampleKind = "windows"
    """How the validation and test text is cut, with the same choices."""
    start: Literal["tokenizer", "bos", "none"] | None = None
    """What [documents begin with](data.md#start-and-end-tokens), except conversations: what the
    `tokenizer` puts before a text, its `bos` token, or `none`. Default: as the data,
    `train.init_from` or the tokenizer has it."""
    append_end: bool = True
    """Adds `data.end_token`, the end-of-text (EOS) token, to documents of text that lack it."""
    score_end: bool = True
    """Whether the loss includes the prediction of the end-of-text token."""
    score_after_end: bool = True
    """Whether the loss includes the prediction of what follows an end-of-text token."""


class GptConfig(StackConfig):
    """A causal, pre-norm stack of layers, and the way its samples are made."""

    norm_position: ClassVar = "pre"
    skip_first_norm: ClassVar = False
    reads_conversations: ClassVar = True

    family: str = "gpt"
    isolate_documents: Annotated[bool, RECIPE] = False
    """Document masking: attention and positions restart with each packed document, and no token is
    predicted across a document's end. A source with conversations always has it."""
    rows: Annotated[SamplesConfig, RECIPE] = SamplesConfig()

    @property
    def has_full_sequences(self) -> bool:
        """Whether documents are packed, so that every training sample has the full length."""
        return self.rows.training != "documents"

    def sample_kind(self, training: bool) -> SampleKind:
        """Return the kind of the training samples, or of the held-out ones."""
        return self.rows.training if training else self.rows.held_out

    def with_bos_setting(self, setting: str | None) -> Self:
        """Return a copy with this value of `rows.start`, which says what a document's BOS is."""
        return self.with_changes(rows=self.rows.with_changes(start=setting))

    def derived_defaults(
        self, seq_length: int, initial_model_config: Section | None
    ) -> dict[str, object]:
        """Return the values of the keys that default to something computed or inherited."""
        # A saved run that records no `rows.start` read its documents as stored, and goes on so.
        default_bos: str | None = "tokenizer"
        if isinstance(initial_model_config, GptConfig):
            default_bos = initial_model_config.rows.start
        rows = self.with_bos_setting(self.rows.start or default_bos).rows
        return super().derived_defaults(seq_length, initial_model_config) | {"rows": rows}
