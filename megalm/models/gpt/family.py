"""GPT's `Family`: its samples, its batches and its loss term."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self, cast

import numpy as np

from megalm.config import ModelConfig, RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.eos import trained_end_token, with_end_token
from megalm.family.base import Family, TextSampler
from megalm.family.flops import matrix_flops, stack_flops
from megalm.family.spec import get_spec
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.conversation_samples import ConversationSamples
from megalm.models.gpt.end_token import check_stored_ends, choose_end_token
from megalm.models.gpt.framing import FramedCorpus, choose_bos_setting, with_framing
from megalm.models.gpt.model import Gpt
from megalm.models.gpt.retokenizing import SampleRetokenizer
from megalm.models.gpt.samples import DocumentSamples, GptSample, WindowSamples
from megalm.models.gpt.text_bytes import TargetByteCounter
from megalm.nn import NO_TARGET, Batch, LossTerm, StageContext
from megalm.nn.packing import pack, padded_step_sizes, segments_and_positions
from megalm.nn.stack import Stack


class GptFamily(Family[GptConfig, GptSample]):
    """Makes samples and batches for next-token prediction, with each document's BOS and EOS."""

    terms: Sequence[LossTerm] = (LossTerm("next_token"),)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        if config.data.end_token:
            tokenizer = with_end_token(tokenizer, config.data.end_token, "data.end_token")
        super().__init__(config, tokenizer)
        rows = self.model_config.rows
        vocabulary = config.model.vocabulary
        self.index_options = IndexOptions(append_eod=rows.append_end)
        self._unscored_id = NO_TARGET  # targets with this id are left out of the loss
        if not rows.score_end:
            self._unscored_id = tokenizer.special.get("eos", NO_TARGET)
        self._head_weights = config.model.hidden_size * vocabulary
        self._bos_ids = get_spec(config.model).framing(tokenizer).bos_ids
        self._byte_counter = TargetByteCounter(tokenizer, vocabulary, self._bos_ids)

    @staticmethod
    def config_for_new_run(
        config: GptConfig,
        tokenizer: Tokenizer,
        sources: TokenizedSources,
        initial_model_config: ModelConfig | None,
    ) -> GptConfig:
        """Return the config with `rows.start` decided, which says what a document's BOS is.

        Raise `UserError` if the stored documents or the tokenizer contradict the config's setting.
        """
        setting = choose_bos_setting(config, tokenizer, sources, initial_model_config)
        return config.with_bos_setting(setting)

    @staticmethod
    def default_end_token(
        config: GptConfig, tokenizer: Tokenizer, indexed: Sequence[Corpus], learnt: str | None
    ) -> str | None:
        """Return the default of `data.end_token`, given the initial weights' end token `learnt`.

        The default is None if no end token is appended, if the tokenizer adds a BOS and an EOS
        itself, or if it has no end token. Raise `UserError` if the documents of one of the
        preprocessed sources, `indexed`, end with another special token.
        """
        if not config.rows.append_end or tokenizer.document_bos is not None:
            return None
        return choose_end_token(tokenizer, indexed, learnt)

    @staticmethod
    def check_end_token(config: RunConfig, tokenizer: Tokenizer, indexed: Sequence[Corpus]) -> None:
        """Raise `UserError` if a resumed run would give stored documents a second end token."""
        rows = cast(GptConfig, config.model).rows
        end_token = trained_end_token(config, tokenizer)
        if rows.start and rows.append_end and end_token:
            check_stored_ends(tokenizer, indexed, end_token)

    @staticmethod
    def model_config_as_trained(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
        """Return the `model` section, with `rows.start` taken from the data if it is unrecorded."""
        model = cast(GptConfig, config.model)
        setting = model.rows.start or TokenizedSources(config).detect_bos_setting(tokenizer)
        return model.with_bos_setting(setting)

    @staticmethod
    def build_model(config: GptConfig, seq_length: int, context: StageContext) -> Stack:
        return Gpt(config, context)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[GptSample]:
        """Return the samples of these documents, which get the BOS and EOS that they lack."""
        config = self.model_config
        length = self.config.data.seq_length
        text: Corpus | FramedCorpus = corpus
        if config.rows.start:  # a run that records none reads its documents as they are stored
            eos = None
            if config.rows.append_end:
                eos = self.tokenizer.require_token("eos", "model.rows.append_end")
            text = with_framing(corpus, self._bos_ids, eos)
        packs = config.sample_kind(training) != "documents"
        if corpus.has_conversations:
            return ConversationSamples(corpus, text, documents, length, packs)
        if not packs:
            return DocumentSamples(text, documents, length)
        return WindowSamples(text, documents, length, config, training)

    def text_sampler(self, loaded: object) -> TextSampler[GptSample]:
        """Return a sampler whose samples are one segment of up to `model.max_positions` tokens."""
        max_length = self.model_config.max_positions or self.config.data.seq_length
        return TextSampler(max_length, lambda ids, targets: GptSample(ids, targets, [len(ids)]))

    def retokenizer_from(self, other: Self) -> SampleRetokenizer | None:
        """Return a retokenizer of `other`'s samples, or None if either tokenizer loses text."""
        if not (self._byte_counter.is_exact and other._byte_counter.is_exact):
            return None
        return SampleRetokenizer(
            other.tokenizer,
            other._bos_ids,
            self.tokenizer,
            self._bos_ids,
            self.config.data.seq_length,
            self.model_config.isolate_documents,
        )

    def sample_loss_mask(self, sample: GptSample) -> list[bool] | None:
        """Return whether each token is scored, if the sample is of conversations."""
        if sample.turn_end_targets is None:
            return None
        targets = self.collate_micro_batch([sample], len(sample.ids)).arrays["targets"]
        return [False, *(targets[:-1] != NO_TARGET).tolist()]

    def collate(self, micro_batches: Sequence[Sequence[GptSample]]) -> list[Batch]:
        """Pack each of a step's micro-batches into a `Batch`."""
        tokens = [sum(len(sample.ids) for sample in samples) for samples in micro_batches]
        sizes = padded_step_sizes(tokens, self.config)
        return list(map(self.collate_micro_batch, micro_batches, sizes))

    def collate_micro_batch(self, samples: Sequence[GptSample], size: int) -> Batch:
        """Pack the samples end to end, padded to `size` tokens.

        The targets that `model.rows` leaves out of the loss become `NO_TARGET`.
        """
        if not self.model_config.rows.score_after_end:
            eos = self.tokenizer.require_token("eos", "model.rows.score_after_end=false")
            samples = [
                replace(sample, targets=np.where(sample.ids == eos, NO_TARGET, sample.targets))
                for sample in samples
            ]
        seq_length = self.config.data.seq_length
        lengths = [length for sample in samples for length in sample.lengths]
        targets = pack([sample.targets for sample in samples], size, NO_TARGET)
        targets[targets == self._unscored_id] = NO_TARGET
        target_count = int(np.count_nonzero(targets != NO_TARGET))
        arrays = segments_and_positions(lengths, size, seq_length)
        arrays["ids"] = pack([sample.ids for sample in samples], size)
        arrays["targets"] = targets
        flops = stack_flops(self.model_config, lengths, is_frozen=bool(self.config.train.only))
        flops += matrix_flops(self._head_weights, target_count)
        byte_counts = [self._byte_counter.count(sample, self._unscored_id) for sample in samples]
        return Batch(
            arrays=arrays,
            size=size,
            counts={"next_token": target_count},
            tokens=sum(lengths),
            flops=flops,
            target_bytes=sum(byte_counts),
            max_length=seq_length,
        )
