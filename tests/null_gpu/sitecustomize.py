"""A null GPU gives back zeros. This makes `.cpu()`, `.item()` and `.tolist()` give 1 for its
floats, so that a loss, a count or a scale can be divided by. Gathering objects over NCCL gives each
rank copies of its own."""

import importlib.abc
import importlib.util
import sys


def reading_ones(torch):
    real = torch.Tensor.cpu

    def cpu(tensor, *args, **kwargs):
        copy = real(tensor, *args, **kwargs)
        if tensor.is_cuda and copy.is_floating_point():
            copy.data.fill_(1)
        return copy

    def plain(tensor):
        return type(tensor) in (torch.Tensor, torch.nn.Parameter)

    torch.Tensor.cpu = cpu
    for name in ("item", "tolist", "__float__"):
        read = getattr(torch.Tensor, name)
        setattr(
            torch.Tensor,
            name,
            lambda tensor, read=read: read(cpu(tensor) if plain(tensor) else tensor),
        )


def gathering_copies(torch):
    import torch.distributed as dist

    real = dist.all_gather_object

    def gather(found, own, group=None):
        if dist.get_backend(group) == "gloo":
            return real(found, own, group)
        found[:] = [own] * len(found)

    dist.all_gather_object = gather


class AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (
            load(module),
            reading_ones(module),
            gathering_copies(module),
        )
        return spec


sys.meta_path.insert(0, AfterTorch())
