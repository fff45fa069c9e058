"""One rank of a DistributedDataParallel step; prints "ok" if it gets both ranks' mean gradient."""

import copy
import sys

import torch
import torch.distributed as distributed

import rtkernels


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = rtkernels.MultiScaleDeformableAttention(16, 2, 1, dropout=0, batch_first=True)
        self.pool = rtkernels.RoIAlignRotated(2, 1.0)

    def forward(self, tokens):
        tokens = self.attention(
            tokens, reference_points=tokens[:, :, None, :2].sigmoid(), spatial_shapes=[(5, 6)]
        )
        return (
            self.pool(tokens.view(1, 5, 6, 16).permute(0, 3, 1, 2), torch.tensor([[0, 3, 2, 4, 3, 0.5]]))
            .square()
            .sum()
        )


rank, store = int(sys.argv[1]), distributed.FileStore(sys.argv[2], 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
torch.manual_seed(0)
model, batches = Model(), torch.randn(2, 1, 30, 16)
alone = copy.deepcopy(model)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(batches[rank]).backward()
with rtkernels.backend("reference"):
    ((alone(batches[0]) + alone(batches[1])) / 2).backward()
torch.testing.assert_close(
    [p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-4
)
distributed.destroy_process_group()
print("ok")
