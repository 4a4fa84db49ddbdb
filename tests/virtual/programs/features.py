"""Custom operators, compiled functions, attention, autocast, pinning through `cudart`, and generators."""

import copy
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch.cuda import Stream, current_stream
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.two_tensor import TwoTensor
from virtual.programs import first, gives, ready, stall


@torch.library.custom_op("conformance::add_aside", mutates_args=["x"])
def add_aside(x: torch.Tensor, joins: bool) -> None:
    side = Stream()
    side.wait_stream(current_stream())
    with torch.cuda.stream(side):
        stall()
        x += torch.ones(len(x), device=x.device)
    if joins:
        current_stream().wait_stream(side)


@torch.library.custom_op("conformance::positive", mutates_args=["count"], device_types="cpu")
def positive(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    kept = x.numpy()[x.numpy() > 0]
    count += len(kept)
    return torch.from_numpy(kept)


@positive.register_kernel("cuda")
def _(x, count):
    count += len(kept := x[x > 0])
    return kept


@torch.library.custom_op("conformance::upload", mutates_args=())
def upload(x: torch.Tensor) -> torch.Tensor:
    return x.cuda()


@torch.library.custom_op("conformance::square", mutates_args=(), device_types="cuda")
def square(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return x * x


square.register_autograd(
    lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@gives([0.0, 1.0])
def a_custom_operator_has_streams_of_its_own():
    seen = []
    for joins in False, True:
        add_aside(x := ready(), joins)
        seen.append(first(x.clone()))
    return seen


@gives(([1.0, 2.0], 2.0, True))
def a_custom_operators_shape_may_depend_on_data():
    x, count = torch.arange(-1.0, 3.0, device="cuda"), ready(size=1)
    stall()
    kept = positive(x + 0, count)
    return kept.tolist(), count.item(), kept.is_cuda


@gives((True, 6.0))
def a_custom_operator_may_upload_and_have_a_gradient():
    x = upload(torch.full((1,), 3.0)).requires_grad_()
    square(x).backward()
    return x.is_cuda, x.grad.item()


@gives(([2.0, 2.0], ["_orig_mod.weight"]))
def compiled_functions_and_modules_run():
    doubled = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)(ready(1.0, 2))
    return doubled.tolist(), list(torch.compile(torch.nn.PReLU().cuda()).state_dict())


def attend(backend, dtype, **options):
    x = torch.ones(1, 2, 8, 8, device="cuda", dtype=dtype, requires_grad=True)
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(x, x, x, **options)
        assert not torch.backends.cuda.math_sdp_enabled()
    out.sum().backward()
    return out.shape == x.grad.shape


@gives([True, True])
def fused_attention_can_be_forced():
    return [
        attend(SDPBackend.FLASH_ATTENTION, torch.bfloat16, is_causal=True, dropout_p=0.1),
        attend(SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    ]


@gives(RuntimeError)
def flash_attention_takes_no_float32():
    attend(SDPBackend.FLASH_ATTENTION, torch.float32)


@gives((torch.bfloat16, torch.float32, torch.bfloat16, torch.float16))
def each_autocast_casts_its_own_devices_tensors():
    host, x = torch.ones(2, 2), ready(1.0).view(2, 2)
    with torch.autocast("cpu"):
        alone = (host @ host).dtype, (x @ x).dtype
        with torch.autocast("cuda"):
            return *alone, (host @ host).dtype, (x @ x).dtype


@contextmanager
def registered():
    host, cudart = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.float32), torch.cuda.cudart()
    address = host.data_ptr()
    torch.cuda.check_error(cudart.cudaHostRegister(address, host.nbytes, 0))
    try:
        yield host
    finally:
        torch.cuda.synchronize()
        torch.cuda.check_error(cudart.cudaHostUnregister(address))


@gives((True, 0.0, 1.0, False))
def registered_memory_is_copied_without_blocking():
    x = ready(1.0)
    with registered() as host:
        stall()
        host[:4].copy_(x, non_blocking=True)
        seen = host.is_pinned(), host[0].item(), first(host)
    return *seen, host.is_pinned()


@gives((16, 7, True, True, False))
def a_generators_state_is_a_seed_and_an_offset():
    generator = torch.Generator("cuda").manual_seed(7)
    torch.rand(4, device="cuda", generator=generator)
    state, offset, twin = generator.get_state(), generator.get_offset(), copy.deepcopy(generator)

    def draw(source=generator):
        return torch.rand(4, device="cuda", generator=source).tolist()

    second, third = draw(), draw()
    generator.set_offset(offset)
    return (
        len(state),
        state.view(torch.int64)[0].item(),
        draw() == second,
        draw(twin) == second,
        second == third,
    )


@gives(("cuda:0", [3.0, 3.0], True))
def a_wrapper_is_on_its_tensors_gpu():
    pair = TwoTensor(ready(1.0, 2), ready(2.0, 2))
    pair.record_stream(Stream())
    total = pair + 1
    return str(total.device), total.b.tolist(), pair.cpu().pin_memory().a.is_pinned()


@gives([True, True])
def backward_runs_on_the_stream_of_another_threads_forward():
    side, seen = Stream(), []

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(current_stream() == side) or grad)

    def forward(x):
        with torch.cuda.stream(side):
            doubled = x * 2
            doubled.grad_fn.register_hook(lambda *_: seen.append(current_stream() == side))
            return Spy.apply(doubled)

    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(forward, ready().requires_grad_() + 1).result()
    current_stream().wait_stream(side)
    y.sum().backward()
    return seen


@gives([2, 2])
def a_stale_part_of_a_flat_parameter_may_be_asked_its_size():
    """As FairScale keeps them. torch raises at any question about such a view's place in the graph."""
    flat = ready().requires_grad_()
    part = flat.split(2)[0]
    with torch.no_grad():
        flat += 1
    with torch.cuda.stream(Stream()), ThreadPoolExecutor(1) as pool:
        return [part.numel(), pool.submit(part.numel).result()]


@gives(([2.0, 4.0, 6.0, 8.0], 10.0))
def data_parallel_sums_its_replicas_gradients():
    layer = torch.nn.Linear(1, 1, bias=False, device="cuda")
    torch.nn.init.constant_(layer.weight, 2)
    outputs = torch.nn.DataParallel(layer, [0, 0])(torch.arange(1.0, 5.0).view(4, 1))
    outputs.sum().backward()
    return outputs.flatten().tolist(), first(layer.weight.grad)
