"""The three matrix products of one of Megatron's linear layers, called without autograd.

They give the output, the input's gradient and the weight's gradient. The last is added straight to
its fp32 `gradient_buffer`. The collectives between tensor ranks are those that Megatron's layer
makes, and in the backward pass they overlap with the products in the same way.

An `Operand` is a matrix that is ready for a product. Its `data` is a plain tensor or, in fp8, the
converted values, which come with a `transposed` copy and a `scale`. A `Scaler` names the fp8 format
of one operand, and None in its place asks for no conversion.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from megalm.kernels import fp8
from megalm.kernels.base import KernelSet
from megalm.kernels.fp8 import Operand, Scaler


def gradient_buffer(parameter: Any) -> Tensor:
    """Return the fp32 tensor to which a hand-written backward pass adds a parameter's gradient.

    Under DDP that is `main_grad`. FSDP reduces only `grad`, and frees it after each backward pass.
    """
    if hasattr(parameter, "main_grad"):
        return parameter.main_grad
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
    return parameter.grad


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """Add `left @ right` to the fp32 matrix `total`, or with `overwrite` write it there.

    The result is never rounded to 16 bits, because a sum over many tokens would overflow fp16.
    """
    beta = 0 if overwrite else 1
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        torch.addmm(total, left.float(), right.float(), beta=beta, out=total)


class Linear:
    """The forward and backward pass of a `ColumnParallelLinear` or a `RowParallelLinear`.

    It uses that module's parameters. Its inputs are [tokens, width] operands. The kernels that make
    them must convert them with `input_scaler` and `grad_output_scaler`, which are None wherever
    this layer wants no fp8.
    """

    def __init__(self, module: Any, kernels: KernelSet, in_fp8: bool) -> None:
        self.weight = module.weight
        self.bias = module.bias
        self._in_fp8 = in_fp8
        self._to_operand = kernels.layer_kernels().operand
        self._maybe_compile = kernels.maybe_compile

        self._group = module.tp_group
        self._ranks = self._group.size()
        self._is_column_parallel = isinstance(module, ColumnParallelLinear)
        self._sequence_parallel = module.config.sequence_parallel
        self._gathers_input = self._sequence_parallel and self._is_column_parallel
        self._gathers_grad_output = self._sequence_parallel and not self._is_column_parallel

        device = self.weight.device
        self._fp8_weight: Operand | None = None
        self._weight_scaler = Scaler(fp8.FORWARD_DTYPE, device) if in_fp8 else None
        self._input_scaler = Scaler(fp8.FORWARD_DTYPE, device) if in_fp8 else None
        self._grad_output_scaler = Scaler(fp8.GRADIENT_DTYPE, device) if in_fp8 else None
        # The kernel that makes an operand converts it, by these two public scalers. But tokens that
        # are still to be gathered are converted here, after the gather, by the private ones. Before
        # the gather, each rank would give them a scale of its own.
        self.input_scaler = None if self._gathers_input else self._input_scaler
        self.grad_output_scaler = None if self._gathers_grad_output else self._grad_output_scaler

    @torch.no_grad()
    def convert_weight(self) -> None:
        """Keep the weight in fp8, always in the same memory, since CUDA graphs read that."""
        converted = self._to_operand(self.weight, self._weight_scaler)
        if self._fp8_weight is None:
            self._fp8_weight = converted
        else:
            for buffer, values in zip(self._fp8_weight, converted, strict=True):
                buffer.copy_(values)

    def _weight_operand(self) -> Operand | None:
        """Return the weight in fp8, which is converted now unless it is kept. None without fp8."""
        if self._in_fp8 and self._fp8_weight is None:
            return self._to_operand(self.weight, self._weight_scaler)
        return self._fp8_weight

    def input_operand(self, values: Tensor) -> Operand:
        """Return a plain tensor as an input for `forward`, where no earlier kernel has made one."""
        return self._to_operand(values, self.input_scaler)

    def forward(self, x: Operand, bias: Tensor | None = None) -> tuple[Tensor, Operand]:
        """Return `x @ weight.T + bias`, and what `backward` needs of `x`.

        The layer's own bias is added only if it is passed, as most are fused into the next kernel.
        """
        # In fp8, the weight's gradient reads only the transpose.
        saved_input = x if self.input_scaler is None else x._replace(data=None)
        if self._gathers_input:
            x = self._to_operand(self._all_gather(x.data)[0], self._input_scaler)
        weight = self._weight_operand()
        if weight is None:
            output = F.linear(x.data, self.weight, bias)
        else:
            output = fp8.matmul(
                x.data, x.scale, weight.data, weight.scale, self.weight.dtype, bias, fast_accum=True
            )
        if self._ranks > 1 and not self._is_column_parallel:
            output, _ = self._reduce(output)
        return output, saved_input

    def backward(self, grad_output: Operand, saved_input: Operand) -> Tensor:
        """Add the weight's gradient to its buffer, and return the input's gradient.

        The bias's gradient is left to the caller. A frozen weight gets no gradient.
        """
        if self._gathers_grad_output:
            grad_output = self._to_operand(
                self._all_gather(grad_output.data)[0], self._grad_output_scaler
            )

        reduces_grad_input = self._ranks > 1 and self._is_column_parallel
        if not self.weight.requires_grad:
            grad_input = self._multiply_by_weight(grad_output)
            return self._reduce(grad_input)[0] if reduces_grad_input else grad_input

        # The input is gathered again while its gradient is computed.
        x = saved_input
        if self._gathers_input:
            gathered_input, gather_handle = self._all_gather(x.data, async_op=True)
        local_grad_input = self._multiply_by_weight(grad_output)
        if self._gathers_input:
            gather_handle.wait()
            x = self._to_operand(gathered_input, self._input_scaler)

        # The input's gradient is reduced while the weight's is computed.
        grad_input = local_grad_input
        reduce_handle = None
        if reduces_grad_input:
            grad_input, reduce_handle = self._reduce(local_grad_input, async_op=True)
        if self._in_fp8:
            fp8.add_product(gradient_buffer(self.weight), grad_output, x, self._maybe_compile)
        else:
            add_product(gradient_buffer(self.weight), grad_output.data.T, x.data)
        if reduce_handle is not None:
            reduce_handle.wait()
        return grad_input

    def _multiply_by_weight(self, grad_output: Operand) -> Tensor:
        """Return `grad_output @ weight`, which is this rank's term of the input's gradient."""
        weight = self._weight_operand()
        if weight is None:
            return grad_output.data @ self.weight
        return fp8.matmul(
            grad_output.data, grad_output.scale, weight.transposed, weight.scale, self.weight.dtype
        )

    def _all_gather(self, local: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        """Gather the tensor ranks' tokens. Return them, and with `async_op` a handle to wait on."""
        gathered = local.new_empty(self._ranks * len(local), local.shape[1])
        handle = dist.all_gather_into_tensor(gathered, local, self._group, async_op)
        return gathered, handle

    def _reduce(self, term: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        """Sum over the tensor ranks. Return the sum, and with `async_op` a handle to wait on.

        Under sequence parallelism, each rank gets only its share of the tokens.
        """
        if not self._sequence_parallel:
            handle = dist.all_reduce(term, group=self._group, async_op=async_op)
            return term, handle
        local = term.new_empty(len(term) // self._ranks, term.shape[1])
        handle = dist.reduce_scatter_tensor(local, term, group=self._group, async_op=async_op)
        return local, handle
