"""The rules by which `megalm plan` chooses a run, each with its source.

Numbers such as 2305.16264 are arXiv's. "The speedrun" is the optimizer track of modded-nanogpt. A
*scored* token is one that the loss predicts: every token of a decoder, and the masked ones of an
encoder. A BLT's rules count patches where the others count tokens.
"""

import math

# nanochat trains on 12 tokens for each weight that a token passes through. An encoder learns only
# from its masked tokens, so here it gets as many of those.
SCORED_TOKENS_PER_WEIGHT = 12
# Eight epochs are worth 6.6 of fresh data, and beyond 16 the returns soon end (2305.16264). An
# encoder scores only a part of the text in each, so it gets the higher limit.
MAX_DECODER_EPOCHS = 8
MAX_ENCODER_EPOCHS = 16

# MosaicBERT (2312.17482) and ModernBERT mask 30%, and MolEncoder found that rate best on molecules.
MASKING_RATE = 0.3
# On text, a rate that falls to 15% does better (2305.15096). The last share of the run has it.
FINAL_MASKING_RATE = 0.15
FINAL_MASKING_SHARE = 0.4

# The speedrun's rate falls linearly over the last 70% of the run. It should end at 0 (2502.15938).
DECAY_SHARE = 0.7
WARMUP_STEPS = 40  # as in nanochat

# The entropy model's share of a BLT's budget. Beyond 50 million weights it gains little
# (2412.09871), and this is the width of such a model.
ENTROPY_BUDGET_SHARE = 0.02
MAX_ENTROPY_WIDTH = 640

# On molecules larger models soon stop gaining (MolEncoder, doi 10.1039/d5dd00369e). This is the
# width of MoLFormer-XL, which was trained on a billion of them (2106.09553).
MAX_MOLECULE_WIDTH = 768

FFN_FACTOR = 3  # the inner width of the gated MLP over the model's, as in the smaller Qwen3 models

# With fewer tokens than this in a step, a GPU waits for its launches and for the other GPUs.
MIN_TOKENS_PER_GPU = 8192

# The widths of the models to choose from. Each has about 1.2 to 2 times the weights of the last.
WIDTHS = (
    *range(32, 128, 16),
    *range(128, 256, 32),
    *range(256, 768, 64),
    *range(768, 2048, 128),
    *range(2048, 4096, 256),
    *range(4096, 16384 + 1, 512),
)


def layers(width: int) -> int:
    """Return a model's depth, on the curve through GPT-3's 12 layers of 768 and 24 of 2,048."""
    return max(round(12 * (width / 768) ** 0.72), 2)


def head_size(width: int, largest: int) -> int:
    """Return the largest usual head size, up to `largest`, that gives two heads or more."""
    sizes = [size for size in (16, 32, 64, 128) if size <= largest and 2 * size <= width]
    return max((size for size in sizes if width % size == 0), default=width)


def seq_length(width: int) -> int:
    """Return the sequence length: twice the width, as near to nanochat's 2,048 at 768.

    Attention then takes about a sixth of the FLOPs at any size.
    """
    return min(nearest_power_of_two(2 * width), 4096)


def byte_window(width: int) -> int:
    """Return the sliding window of layers over bytes: Meta's 512, or the width if that is less."""
    return min(nearest_power_of_two(width), 512)


def vocabulary(layer_weights: float, width: int) -> int:
    """Return the vocabulary of the law in 2407.13623, rounded up to a power of two."""
    size = 3.15e6 * (layer_weights / 33e6) ** 0.835 / width
    return min(max(2 ** math.ceil(math.log2(size)), 512), 131_072)


def fresh_epochs(epochs: float) -> float:
    """Return how many epochs of fresh data so many over the same data are worth (2305.16264)."""
    if epochs <= 1:
        return epochs
    return 1 + 15.4 * -math.expm1(-(epochs - 1) / 15.4)


def batch_tokens(tokens: float) -> float:
    """Return the tokens in a step of a run of so many tokens, by the Step Law (2503.04715)."""
    return 0.58 * tokens**0.571


def muon_lr(width: int) -> float:
    """Return Muon's peak rate: nanochat's 0.02, in megalm's scale of the update."""
    return 0.02 / (0.2 * math.sqrt(width))


def adamw_lr(flops: float) -> float:
    """Return AdamW's peak rate by DeepSeek's law (2401.02954), for a user who asks for AdamW."""
    return 0.3118 * flops**-0.125


# The speedrun's rates for the word embeddings and for an untied head, as multiples of Muon's. The
# first is scaled to embeddings that start with a deviation of 1 / sqrt(width).
EMBEDDING_LR_FACTOR = 5.0
HEAD_LR_FACTOR = 1.0


def weight_decay(lr: float, steps: float, tokens_per_weight: float, epochs: float) -> float:
    """Return the decay at which the weights remember the right share of the run (2505.13738).

    Repeated data needs more (2509.14786), here by the root of the epochs.
    """
    remembered_share = 1.084 * tokens_per_weight**-0.527
    return math.sqrt(max(epochs, 1)) / (lr * steps * remembered_share)


# A continued run. With 25% of its old data replayed, a model that learns another language keeps
# about the loss of one trained on both from the start (2403.08763).
REPLAY_SHARE = 0.25
# Up to four epochs are nearly as good as fresh data (2305.16264). A trained model then soon learns
# a small corpus by heart.
MAX_CONTINUED_EPOCHS = 4
MAX_CONTINUED_LENGTH = 4096
_MAX_CONTINUED_LR = 6e-4  # the default of `optimizer.lr`
CONTINUED_WARMUP_SHARE = 0.01  # as in 2403.08763, which finds that the length matters little
# New tokens' rows are trained first, while the rest is frozen (2012.05628, 2402.14714). The share
# of the run and the factor on their rate are megalm's own.
EMBEDDING_STAGE_SHARE = 0.2
NEW_EMBEDDING_LR_FACTOR = 3.0


def continued_lr(width: int) -> float:
    """Return AdamW's peak rate for continuing a trained model. It is megalm's own rule.

    It gives 2.6e-4 for RoBERTa-base, which has been continued at 1e-4 to 5e-4 (2004.10964). For
    Llama 2 7B it gives 4.9e-5, a sixth of the rate of that model's own training.
    """
    return min(two_digits(0.2 / width), _MAX_CONTINUED_LR)


def held_out_share(tokens: float, documents: float) -> float:
    """Return the share of the data for validation, which the test data has too.

    That is 5 million tokens or 2%, whichever is less, but at least two documents. It is megalm's
    own rule: enough to tell two runs apart, and too little to be missed in training.
    """
    return min(max(min(5e6 / tokens, 0.02), 2 / documents), 0.25)


def two_digits(value: float) -> float:
    """Round to two significant digits."""
    return float(f"{value:.2g}")


def nearest_power_of_two(value: float) -> int:
    return 2 ** max(round(math.log2(value)), 0)
