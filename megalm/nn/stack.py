"""A model of embeddings, one stack of layers, and a head over the vocabulary."""

import copy
import math
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megalm.config.stack import StackConfig
from megalm.errors import UserError
from megalm.kernels.segments import KeyValueCache, Segments
from megalm.nn.batch import Batch, PaddedInputs
from megalm.nn.context import StageContext
from megalm.nn.head import Head
from megalm.nn.layer import dropout, rotary_embedding, transformer_block, transformer_config
from megalm.nn.model import Model
from megalm.parallel.shards import Shard

_BEFORE_ACTIVATION = ("linear_fc1", "head_dense", "pooler")


class Stack(Model):
    """Subclasses add their head's own layers, then call `add_output_layer`.

    Modules are registered in the order they run, which overlapped communication relies on.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        model_config: StackConfig,
        context: StageContext,
        *,
        embedding_norm: bool = False,
        token_types: int = 0,
    ) -> None:
        super().__init__(config := transformer_config(model_config, context), context.groups)
        self.model_config, self.vocab_size = model_config, model_config.vocabulary
        self.longest, has_rope = model_config.max_positions or 0, model_config.positions == "rope"
        self.pre_process, self.post_process, self.vp_stage = (
            context.is_first,
            context.is_last,
            context.chunk,
        )
        self.share_embeddings_and_output_weights = model_config.tie_embeddings
        self.token_types = token_types
        self.initial_cutoff = 3.0 if model_config.init == "fan_in" else None
        self.padded_vocab_size = model_config.stored_vocabulary(context.layout.tensor)
        self._kernels = context.kernels
        self._norm = context.kernels.specs.layer_norm(rms_norm=model_config.norm == "rmsnorm")

        if context.is_first:
            self.embedding = LanguageModelEmbedding(
                # Dropout comes after the optional norm, so `_embed` applies it.
                _changed(config, hidden_dropout=0.0, gradient_accumulation_fusion=False),
                self.padded_vocab_size,
                self.longest,
                position_embedding_type="rope" if has_rope else "learned_absolute",
                num_tokentypes=token_types,
                tp_group=self.tp_group,
                pg_collection=context.groups,
            )
            self.embedding_norm = self.norm(config) if embedding_norm else None
        self.rope = rotary_embedding(model_config, context) if has_rope else None
        self.decoder = transformer_block(model_config, config, context, self.longest)
        # The head works on whole rows, which every tensor rank holds alike.
        self.head_config = _changed(
            config, sequence_parallel=False, gradient_accumulation_fusion=False
        )

    def norm(self, config: TransformerConfig) -> torch.nn.Module:
        return self._norm(
            config=config, hidden_size=config.hidden_size, eps=self.model_config.norm_eps
        )

    def add_output_layer(self, bias: bool) -> None:
        if self.post_process:
            self.output_layer = Head(
                self.config.hidden_size,
                self.padded_vocab_size,
                vocab_size=self.vocab_size,
                kernels=self._kernels,
                config=self.head_config,
                init_method=self.config.init_method,
                bias=bias,
                skip_weight_param_allocation=self.pre_process and self.model_config.tie_embeddings,
                tp_group=self.tp_group,
                pg_collection=self.pg_collection,
            )
        if self.pre_process or self.post_process:
            self.setup_embeddings_and_output_layer()

    def initial_std(self, shard: Shard) -> float:
        joins_residual = shard.key.endswith(("linear_proj.weight", "linear_fc2.weight"))
        std = (
            shard.whole_shape[1] ** -0.5
            if self.model_config.init == "fan_in"
            else self.model_config.init_std
        )
        if joins_residual and self.model_config.scale_residual_init:
            return std / math.sqrt(2 * self.model_config.layers)
        return std

    def initial_bound(self, shard: Shard) -> float | None:
        module = shard.key.split(".")[-2]
        if self.model_config.init == "uniform_before_activation" and module in _BEFORE_ACTIVATION:
            return self.model_config.hidden_size**-0.5
        return None

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        hidden = self.states(batch)
        return self.losses(hidden, batch) if self.post_process else hidden

    def states(self, batch: Batch) -> Tensor:
        """[tokens, 1, hidden] after this stage's layers; on the last stage, of whole rows."""
        embedded = None
        if self.pre_process:
            types = batch.tensor("token_types") if self.token_types else None
            embedded = self._embed(batch.tensor("ids"), batch.tensor("positions"), types)
        hidden = self._transform(embedded, batch.segments("lengths", self.longest))
        if self.post_process and self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.tp_group
            )
        return hidden

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The summed loss of each term, from [tokens, 1, hidden]."""
        raise NotImplementedError

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        return hidden

    def token_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of [tokens, 1, hidden] against [tokens]."""
        return self._head(hidden, targets)

    def vocabulary_logits(self, hidden: Tensor) -> Tensor:
        """For a whole model: [tokens, vocabulary] from [tokens, 1, hidden]."""
        return self._head(hidden, None)[:, : self.vocab_size]

    def logits(self, inputs: PaddedInputs) -> Tensor:
        ids, real, token_types = inputs.ids, inputs.real, inputs.token_types
        length = ids.shape[1]
        if self.rope is None and length > self.longest:
            raise UserError(
                f"The sequences have {length} tokens; the model has {self.longest} positions."
            )
        if token_types is None:
            token_types = torch.zeros_like(ids)
        types = token_types[real]
        if types.min() < 0 or types.max() >= max(self.token_types, 1):
            raise UserError(f"token_type_ids go beyond the model's {self.token_types} token types.")
        positions = torch.arange(length, device=ids.device).expand_as(ids)
        embedded = self._embed(ids[real], positions[real], types if self.token_types else None)
        lengths = [count for count in real.sum(dim=1).tolist() if count]
        hidden = self._transform(embedded, Segments.of(lengths, length, ids.device))
        return self.vocabulary_logits(hidden)

    def packed_logits(self, ids: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """For a whole model: [tokens, vocabulary] from [tokens]."""
        hidden = self._transform(self._embed(ids, positions, None), segments)
        return self.vocabulary_logits(hidden)

    def continued_logits(self, ids: Tensor, cache: KeyValueCache) -> Tensor:
        """For a causal model: of the ids that follow those in the cache."""
        segments = cache.next(len(ids), ids.device)
        positions = segments.first_position + torch.arange(len(ids), device=ids.device)
        return self.packed_logits(ids, positions, segments)

    def _embed(self, ids: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        """[tokens] to [tokens, 1, hidden]; under sequence parallelism, this rank's share."""
        hidden = self.embedding(ids[None], positions[None], None if types is None else types[None])
        if self.embedding_norm is not None:
            hidden = self.embedding_norm(hidden)
        return dropout(hidden, self.config, self.training, self.model_config.embedding_dropout)

    def _transform(self, embedded: Tensor | None, segments: Segments) -> Tensor:
        angles = None
        if self.rope is not None:
            angles = self.rope(segments.max_seqlen_q, segments.first_position, packed_seq=True)
        return self.decoder(
            embedded, attention_mask=None, rotary_pos_emb=angles, packed_seq_params=segments
        )

    def _head(self, hidden: Tensor, targets: Tensor | None) -> Tensor:
        tied = (
            self.shared_embedding_or_output_weight() if self.model_config.tie_embeddings else None
        )
        return self.output_layer(self.before_output_layer(hidden).squeeze(1), tied, targets)


def _changed(config: TransformerConfig, **changes: Any) -> TransformerConfig:
    """`dataclasses.replace` would validate again, which Megatron's config does not survive."""
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed
