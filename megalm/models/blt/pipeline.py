"""What crosses a stage boundary.

Megatron sends one tensor of the global width. The encoder's byte states, which only the last stage
reads, travel in it as extra rows, and their gradient comes back the same way.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.models.blt.config import BltConfig


def sent_rows(config: BltConfig, byte_size: int, patch_size: int, tensor: int) -> int:
    """Under sequence parallelism each tensor rank sends its own share, in whole rows."""
    byte_values = byte_size * config.local.hidden_size
    return patch_size + tensor * -(-byte_values // (tensor * config.hidden_size))


def joined(patches: Tensor, bytes_: Tensor, rows: int) -> Tensor:
    width = patches.shape[-1]
    spare = (rows - len(patches)) * width - bytes_.numel()
    return torch.cat([patches, F.pad(bytes_.flatten(), (0, spare)).view(-1, 1, width)])


def separated(sent: Tensor, patches: int, bytes_: int, byte_width: int) -> tuple[Tensor, Tensor]:
    first, rest = sent.split([patches, len(sent) - patches])
    return first, rest.flatten()[: bytes_ * byte_width].view(bytes_, 1, byte_width)
