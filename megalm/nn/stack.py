"""A model of embeddings, one stack of layers and a head over the vocabulary: BERT or GPT."""

import math
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megalm.config import StackConfig
from megalm.errors import UserError
from megalm.kernels.segments import KeyValueCache, Segments
from megalm.nn.batch import Batch, PaddedInputs
from megalm.nn.head import Head
from megalm.nn.layer import apply_dropout, copy_config, norm_builder, transformer_block
from megalm.nn.loss import TargetScores
from megalm.nn.model import Model
from megalm.nn.stage import StageContext
from megalm.parallel.context import local_tokens
from megalm.parallel.shards import Shard

# The tensors with a row for each token. A parameter has the same name as its key in a checkpoint.
VOCABULARY_KEYS = ("embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias")

# The linear layers that an activation follows, for `model.init=uniform_before_activation`.
_MODULES_BEFORE_ACTIVATION = ("linear_fc1", "head_dense", "pooler")
_FAN_IN_CUTOFF = 3.0  # standard deviations, at which `model.init=fan_in` truncates its draws


class Stack(Model):
    """One pipeline stage of BERT or GPT. The first has the embeddings, and the last the head.

    A subclass's constructor adds any layers of its own head and then calls `add_output_layer`. The
    subclass also implements `losses`, or overrides `forward`. Hidden states are [tokens, 1, hidden]
    throughout.
    """

    def __init__(
        self,
        config: StackConfig,
        context: StageContext,
        has_embedding_norm: bool = False,
        token_types: int = 0,
    ) -> None:
        super().__init__(config, context)
        self.model_config = config  # `self.config` is Megatron's
        self.token_types = token_types
        self.context_group = context.groups.cp
        self._kernels = context.kernels
        self._z_loss = context.z_loss
        self._in_fp8 = context.precision == "fp8"
        # Whether the last layer can leave out the tokens whose final states are not read.
        holds_all_tokens = not context.layout.sequence and context.layout.context == 1
        has_fused_layers = context.kernels.fuses_layers and not config.experts
        self.can_select_tokens = has_fused_layers and holds_all_tokens
        self.max_positions = 0 if config.max_positions is None else config.max_positions
        self.share_embeddings_and_output_weights = config.tie_embeddings
        self.initial_cutoff = _FAN_IN_CUTOFF if config.init == "fan_in" else None
        self.padded_vocab_size = config.padded_vocab_size(context.layout.tensor)

        # Megatron's config for the modules outside the layers: the embeddings and the head.
        outer_config = copy_config(self.config, gradient_accumulation_fusion=False)
        if context.is_first:
            position_type = "rope" if config.positions == "rope" else "learned_absolute"
            self.embedding = LanguageModelEmbedding(
                copy_config(outer_config, hidden_dropout=0.0),  # `_embed` applies the dropout
                self.padded_vocab_size,
                self.max_positions,
                position_embedding_type=position_type,
                num_tokentypes=token_types,
                tp_group=self.tp_group,
                pg_collection=context.groups,
            )
            self.embedding_norm = self.build_norm(self.config) if has_embedding_norm else None
        self.decoder = transformer_block(config, self.config, context, self.max_positions)
        # The head works on whole sequences, which every tensor rank holds alike.
        self.head_config = copy_config(outer_config, sequence_parallel=False)

    def build_norm(self, config: TransformerConfig) -> torch.nn.Module:
        """Build a norm of the hidden size, of the same kind as those in the layers."""
        build = norm_builder(self.model_config, self._kernels)
        return build(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)

    def add_output_layer(self, bias: bool) -> None:
        """Build the head on the last stage, and tie it to the embeddings if the model asks."""
        if self.post_process:
            self.output_layer = Head(
                self.config.hidden_size,
                self.padded_vocab_size,
                vocab_size=self.vocab_size,
                kernels=self._kernels,
                z_loss=self._z_loss,
                in_fp8=self._in_fp8,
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
        """Return the standard deviation with which this matrix is initialised."""
        config = self.model_config
        std = shard.whole_shape[1] ** -0.5 if config.init == "fan_in" else config.init_std
        matrix = config.matrix_for_key(shard.key)
        writes_to_residual = matrix is not None and not matrix.is_column_parallel
        if config.scale_residual_init and writes_to_residual:
            return std / math.sqrt(2 * config.layers)
        return std

    def initial_bound(self, shard: Shard) -> float | None:
        """Return b if this matrix or bias is initialised uniformly in [-b, b], and else None."""
        config = self.model_config
        module_name = shard.key.split(".")[-2]
        if config.init == "uniform_before_activation" and module_name in _MODULES_BEFORE_ACTIVATION:
            return config.hidden_size**-0.5
        return None

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Take the previous stage's output from Megatron's pipeline schedule."""
        self.decoder.set_input_tensor(received[0])

    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the hidden states for the next stage or, on the last, each term's summed loss."""
        hidden = self.hidden_states(batch)
        return self.losses(hidden, batch) if self.post_process else hidden

    def hidden_states(self, batch: Batch, wanted_tokens: Tensor | None = None) -> Tensor:
        """Run any embeddings and this stage's layers, and return the hidden states.

        Under sequence parallelism, the last stage gathers the tokens of all tensor ranks. With
        `wanted_tokens`, which needs `can_select_tokens`, it returns only the states at those
        indices.
        """
        embedded = self._embed_batch(batch) if self.pre_process else None
        max_length = batch.max_length if batch.max_length > 0 else self.max_positions
        segments = batch.segments("lengths", max_length)
        segments.real_tokens = batch.tokens
        segments.wanted_tokens = wanted_tokens
        hidden = self._transform(embedded, segments)
        if self.post_process and self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.tp_group
            )
        return hidden

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return the summed loss of each term, from the final hidden states."""
        raise NotImplementedError

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        """Apply the layers that a subclass has between the stack and the output layer."""
        return hidden

    def token_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of the hidden states' predictions of [tokens] targets.

        A context rank passes its share of `hidden`, and all of `targets`.
        """
        return self._apply_head(hidden, local_tokens(targets, self.context_group))

    def score_targets(self, batch: Batch) -> TargetScores:
        """Run the last stage, and score each entry of the batch's `targets`."""
        return self.token_scores(self.hidden_states(batch), batch.tensor("targets"))

    def token_scores(self, hidden: Tensor, targets: Tensor) -> TargetScores:
        """Return each target's loss, and whether that target has the top logit.

        A context rank passes its share of `hidden` and all of `targets`, and gets the scores of its
        share.
        """
        return self._apply_head(hidden, local_tokens(targets, self.context_group), per_target=True)

    # The next four methods are for inference, and need a model that is whole on this rank.

    def vocabulary_logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] logits from the final hidden states."""
        return self._apply_head(hidden, targets=None)[:, : self.vocab_size]

    def logits(self, inputs: PaddedInputs) -> Tensor:
        """Return [real tokens, vocabulary] logits. Raise `UserError` if the inputs do not fit."""
        ids = inputs.ids
        is_real = inputs.is_real
        length = ids.shape[1]
        if self.model_config.positions == "learned" and length > self.max_positions:
            raise UserError(
                f"The sequences have {length} tokens; the model has {self.max_positions} positions."
            )
        padded_types = torch.zeros_like(ids) if inputs.token_types is None else inputs.token_types
        types = padded_types[is_real]
        if types.min() < 0 or types.max() >= max(self.token_types, 1):
            raise UserError(f"token_type_ids go beyond the model's {self.token_types} token types.")

        if self.model_config.padding_takes_positions:
            positions = torch.arange(length, device=ids.device).expand_as(ids)
        else:
            positions = is_real.cumsum(dim=1) - 1

        # Pack the real tokens, with one segment for each sequence that has any.
        embedded = self._embed(
            ids[is_real], positions[is_real], types if self.token_types else None
        )
        lengths = [count for count in is_real.sum(dim=1).tolist() if count > 0]
        segments = Segments.of(lengths, length, ids.device)
        segments.shape_recurs = False
        return self.vocabulary_logits(self._transform(embedded, segments))

    def packed_logits(self, ids: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """Return [tokens, vocabulary] logits for a packed sequence of [tokens] ids."""
        hidden = self._transform(self._embed(ids, positions), segments)
        return self.vocabulary_logits(hidden)

    def continued_logits(self, ids: Tensor, cache: KeyValueCache) -> Tensor:
        """Append `ids` to the text in `cache`, and return a causal model's logits for them."""
        segments = cache.advance(len(ids), ids.device)
        positions = segments.first_position + torch.arange(len(ids), device=ids.device)
        return self.packed_logits(ids, positions, segments)

    def _embed_batch(self, batch: Batch) -> Tensor:
        """Embed this context rank's share of the batch's tokens."""
        ids = local_tokens(batch.tensor("ids"), self.context_group)
        positions = local_tokens(batch.tensor("positions"), self.context_group)
        types = None
        if self.token_types:
            types = local_tokens(batch.tensor("token_types"), self.context_group)
        return self._embed(ids, positions, types)

    def _embed(self, ids: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """Embed [tokens] ids. Under sequence parallelism, return only this tensor rank's share."""
        hidden = self.embedding(ids[None], positions[None], None if types is None else types[None])
        if self.embedding_norm is not None:
            hidden = self.embedding_norm(hidden)
        rate = self.model_config.embedding_dropout
        return apply_dropout(hidden, self.config, self.training, rate)

    def _transform(self, embedded: Tensor | None, segments: Segments) -> Tensor:
        """Run this stage's layers. Past the first stage, their input is `set_input_tensor`'s."""
        return self.decoder(embedded, attention_mask=None, packed_seq_params=segments)

    def _apply_head(self, hidden: Tensor, targets: Tensor | None, per_target: bool = False) -> Any:
        """Apply `before_output_layer` and the output layer.

        Without `targets`, return this tensor rank's logits. With them, return the summed
        cross-entropy or, if `per_target` is set, their `TargetScores`.
        """
        tied_weight = None
        if self.model_config.tie_embeddings:
            tied_weight = self.shared_embedding_or_output_weight()
        hidden = self.before_output_layer(hidden).squeeze(1)
        return self.output_layer(hidden, tied_weight, targets, per_target)
