"""Code written for CUDA. test_compat_cpu_mode.py runs this file under `rtkernels run --cpu`."""

import io
import multiprocessing
import pickle
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
import torchvision
from torch import nn

import rtkernels

GPUS = ["cuda", "cuda:1", 0, torch.device("cuda", 0)]


@pytest.mark.parametrize("gpu", GPUS)
def test_every_way_to_name_a_gpu_gives_the_cpu(gpu):
    x = torch.ones(2)
    made = [
        x.cuda(gpu, non_blocking=True),
        x.to(gpu, torch.float64),
        x.to(device=gpu),
        x.new_ones(2, device=gpu),
        x.new_tensor([1, 1], device=gpu),
        torch.ones(2, device=gpu),
        torch.ones_like(x, device=gpu),
        torch.tensor([1, 1], device=gpu),
        torch.as_tensor([1, 1], device=gpu),
        torch.randint(1, 2, (2,), device=gpu, generator=torch.Generator(gpu)),
        torch.linspace(1, 1, 2, device=gpu),
        nn.LayerNorm(2, device=gpu).weight,
        nn.LayerNorm(2).to(gpu).weight,
        nn.BatchNorm1d(2).cuda(gpu).running_var,
        x.to(x.get_device()),
    ]
    with torch.device("cuda"):
        made.append(torch.ones(2))
    assert all(each.device.type == "cpu" and each.tolist() == [1, 1] for each in made)


def test_a_default_device_lazy_layers_and_a_pinning_loader():
    torch.set_default_device("cuda")
    assert torch.ones(1).is_cpu
    torch.set_default_device(None)
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).cuda().cpu().to("cuda")
    with pytest.warns(UserWarning, match="pin"):
        (batch,) = torch.utils.data.DataLoader(torch.rand(4, 2), 4, pin_memory=True)
    assert model(batch.cuda(non_blocking=True)).shape == (4, 3)


def test_other_devices_are_left_alone():
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    assert torch.ones(2).to("meta").is_meta and torch.ones(2, device="meta").is_meta


def test_moves_copy_as_real_ones_do():
    array = np.zeros(2, np.float32)
    host = torch.from_numpy(array)
    for moved in (host.cuda(), host.to("cuda"), torch.as_tensor(array, device="cuda")):
        snapshots = moved.cpu(), moved.to("cpu")
        assert moved.cuda() is moved and moved.to(moved.device) is moved
        moved += 1
        assert not array.any() and not any(each.any() for each in snapshots)
    layer = nn.Linear(1, 1)
    weight = layer.weight
    assert layer.cuda().weight is weight and weight.cuda() is weight


def test_typed_tensors_and_pinned_memory():
    assert torch.cuda.IntTensor(2, 3).zero_().dtype == torch.int32
    x = torch.cuda.FloatTensor([1.5])
    assert isinstance(x, torch.cuda.FloatTensor)
    assert x.type("torch.cuda.LongTensor").tolist() == x.type(torch.cuda.LongTensor).tolist() == [1]
    assert x.type() == "torch.FloatTensor"
    assert x.pin_memory().item() == 1.5 and torch.ones(1, pin_memory=True).item() == 1


def test_threads_and_backward_have_it():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad * torch.full((1,), 2.0, device="cuda"))

    x = torch.ones(1, device="cuda", requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Doubled.apply(x.cuda()).backward()).result()
    assert x.grad.item() == 2


def test_is_cuda_holds_only_where_it_is_demanded():
    x = torch.ones(1).cuda()
    # pytest rewrites these, and keeps their line numbers.
    assert x.is_cuda and all(each.is_cuda for each in [x])
    if not x.is_cuda:
        raise NotImplementedError
    assert not x.is_cuda
    path = "triton" if x.is_cuda else "plain"
    assert path == "plain"


def test_the_program_sees_a_gpu_and_rtkernels_and_torch_see_none():
    from rtkernels.cpp_extension import gpu, guises
    from rtkernels.verify.backends import has_gpu

    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert not has_gpu() and gpu.count() == 0 and guises.KERNELS_FIRST
    assert not torch.accelerator.is_available()
    torch.cuda.set_device(0)
    with torch.cuda.device(torch.cuda.current_device()):
        assert torch.cuda.get_device_name() == "CPU" and torch.cuda.max_memory_allocated() == 0


def test_streams_and_events():
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    before = time.perf_counter()
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
        torch.ones(1).cuda().record_stream(torch.cuda.current_stream())
    torch.cuda.current_stream().wait_stream(side)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert side.query() and 0 < start.elapsed_time(end) <= 1000 * (time.perf_counter() - before)


def test_seeds_and_generators():
    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # as a real GPU saves it
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert first.equal(torch.rand(3, device="cuda")) and first.equal(torch.rand(3, generator=generator))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mixed_precision():
    class InFloat(torch.autograd.Function):
        forward = staticmethod(torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)(lambda ctx, x: x @ x))

    layer, x = nn.Linear(1, 1, bias=False).cuda(), torch.ones(1, 1).cuda()
    before, scaler = layer.weight.item(), torch.cuda.amp.GradScaler(init_scale=4)
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
    with torch.cuda.amp.autocast():
        loss = layer(x)
        assert torch.is_autocast_enabled() and loss.dtype == torch.float16
        assert InFloat.apply(x.half()).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert layer(x).dtype == torch.float32
    scaler.scale(loss.float()).backward()
    assert layer.weight.grad.item() == 4
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    assert layer.weight.item() == pytest.approx(before - 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_repeated_under_the_same_autocast(reentrant):
    dtypes, x = [], torch.ones(1, 1, device="cuda", requires_grad=True)

    def block(x):
        dtypes.append((product := x.detach() @ x.detach()).dtype)
        return x * product

    with torch.autocast("cuda", torch.bfloat16):
        output = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
    output.backward()
    assert dtypes == [torch.bfloat16] * 2


@pytest.mark.parametrize("where", [None, "cuda", torch.device("cuda:1"), lambda storage, _: storage.cuda(0)])
def test_a_checkpoint_from_a_gpu_loads(where):
    saved, from_gpu = io.BytesIO(), io.BytesIO()
    torch.save(torch.arange(3), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(from_gpu, "w") as target:
        assert b"\3\0\0\0cpu" in source.read("archive/data.pkl")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    from_gpu.seek(0)
    assert torch.load(from_gpu, map_location=where).tolist() == [0, 1, 2]


def test_data_parallel_and_nccl(tmp_path):
    x = torch.tensor([[1.0], [3.0]]).cuda()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(1, eps=1e-12)).cuda()
    assert nn.DataParallel(model, device_ids=[0, 1])(x).tolist() == [[-1], [1]]
    torch.distributed.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    nn.parallel.DistributedDataParallel(model, [0], output_device=0)(x).sum().backward()
    torch.distributed.barrier(device_ids=[0])
    torch.distributed.destroy_process_group()
    assert model.bias.grad.item() == 2


def shifted(x):
    return x + torch.ones(2, device=x.device).to(x.dtype)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torch_still_knows_its_functions():
    compiled = torch.compile(lambda x: shifted(x.cuda()) * torch.ones(2, device="cuda"), backend="eager")
    for function in (torch.jit.script(shifted), compiled):
        assert function(torch.ones(2)).tolist() == [2, 2]
    saved = io.BytesIO(torch.jit.script(shifted).save_to_buffer())
    assert torch.jit.load(saved, map_location="cuda")(torch.ones(2)).tolist() == [2, 2]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def test_spawned_workers_have_it():
    program = "__import__('torch').ones(1, device='cuda').item()"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, (program, {})) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchvisions_deformable_convolution_is_ours_in_eager_calls_only(monkeypatch):
    calls, ours = [], rtkernels._api.deform_conv2d
    monkeypatch.setattr(rtkernels._api, "deform_conv2d", lambda *args: calls.append(1) or ours(*args))
    torch.manual_seed(0)
    layer = torchvision.ops.DeformConv2d(4, 6, 3, padding=1, groups=2)
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    inputs = [each.requires_grad_() for each in (x, torch.randn(2, 36, 5, 5), torch.rand(2, 18, 5, 5))]
    results = []
    for model in (layer, torch.jit.script(layer), torch.jit.trace(layer, inputs, check_trace=False)):
        output = model(*inputs)
        assert output.is_contiguous() and len(calls) == 1
        results.append([output, *torch.autograd.grad(output.square().sum(), [*inputs, *layer.parameters()])])
    torch.testing.assert_close(results[0], results[1], rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="offset"):
        torchvision.ops.deform_conv2d(x, torch.zeros(2, 1, 3, 3), layer.weight)
