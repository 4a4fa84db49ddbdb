"""Tensors, modules and autograd."""

import copy
import io
import pickle

import torch
from torch import nn
from torch.cuda import Stream, current_stream
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from virtual.programs import first, gives, ready, stall


@gives({"cuda:0"})
def every_spelling_reaches_the_gpu():
    x, host = ready(), torch.ones(2)
    with torch.device("cuda"):
        by_default = [torch.ones(2), torch.tensor([1]), nn.Linear(1, 1).weight]
    made = [
        *(torch.zeros(2, device=device) for device in (0, "cuda", "cuda:0", torch.device(0), x.device)),
        *(host.cuda(), host.to(0), host.to(x), host.type_as(x), host.type("torch.cuda.FloatTensor")),
        *(torch.as_tensor([1], device="cuda"), torch.ones_like(host, device="cuda"), torch.rand_like(x)),
        *(x.new_tensor([1]), x.new_zeros(2), x.new(2), x[1:], x.data, nn.Linear(1, 1).to(0).weight),
    ]
    return {str(tensor.device) for tensor in made + by_default}


@gives((True, False, 0, "torch.cuda.FloatTensor", "cuda:0", True, "cpu"))
def a_tensor_says_where_it_is():
    x = ready()
    where = x.is_cuda, x.is_cpu, x.get_device(), x.type(), str(x.untyped_storage().device)
    return *where, x.cuda() is x, str(torch.zeros_like(x, device="cpu").device)


@gives(["tensor([2., 2.], device='cuda:0', grad_fn=<MulBackward0>)", "tensor([], device='cuda:0')", "2.0"])
def printing():
    y = ready(1.0, 2).requires_grad_() * 2
    return [f"{y}", repr(ready(size=0)), f"{y[0]:.1f}"]


@gives([[0.0, 5.0], [0.0, 5.0]])
def views_share_memory():
    x = ready()
    x.view(2, 2).t()[1].fill_(5)
    return x.view(2, 2).tolist()


@gives(([2.0, 2.0], (2,)))
def out_is_resized():
    out = torch.empty(0, device="cuda")
    torch.add(ready(1.0, 2), 1, out=out)
    return out.tolist(), tuple(out.shape)


@gives(RuntimeError)
def cpu_and_gpu_do_not_mix():
    ready() + torch.ones(4)


@gives(RuntimeError)
def a_cpu_scalar_cannot_be_written_by_the_gpu():
    torch.tensor(1.0).add_(ready().sum())


@gives(RuntimeError)
def a_cpu_module_refuses_a_gpu_input():
    nn.Linear(4, 1)(ready())


@gives(RuntimeError)
def a_cpu_tensor_refuses_gpu_indices():
    torch.ones(4)[ready().long()]


@gives(RuntimeError)
def a_cpu_generator_cannot_serve_the_gpu():
    torch.rand(2, device="cuda", generator=torch.Generator())


@gives(TypeError)
def numpy_needs_the_cpu():
    ready().numpy()


@gives(torch.AcceleratorError)
def an_absent_device_is_an_error():
    torch.zeros(1, device=f"cuda:{torch.cuda.device_count()}")


@gives(RuntimeError)
def a_shape_error_is_raised_at_the_launch():
    x, y = ready(size=2), ready(size=3)
    stall()
    x.add_(y)


@gives(RuntimeError)
def a_shifted_view_cannot_be_written_in_place():
    x = ready()
    x[1:].add_(x[:-1])


@gives(3.0)
def a_cpu_scalar_is_read_at_the_launch():
    x, scalar = ready(1.0), torch.tensor(3.0)
    stall()
    y = x * scalar
    scalar.fill_(4)
    return first(y)


@gives([True, False, True, True])
def random_numbers_follow_their_seed():
    torch.manual_seed(1)
    state = torch.get_rng_state()
    a, b = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    untouched = torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    own = [torch.randn(4, device="cuda", generator=torch.Generator("cuda").manual_seed(2)) for _ in range(2)]
    return [torch.equal(a, torch.rand(4, device="cuda")), torch.equal(a, b), untouched, torch.equal(*own)]


@gives([("cuda:0", 1.0), ("cpu", 1.0), ("cuda:0", 1.0), ("cuda:0", 1.0)])
def saving_and_copying_wait_for_the_values():
    x, file = ready(), io.BytesIO()
    stall()
    x.fill_(1)
    torch.save(x, file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=where) for where in (None, "cpu")]
    return [(str(t.device), first(t)) for t in (*loaded, copy.deepcopy(x), pickle.loads(pickle.dumps(x)))]


@gives(True)
def training_matches_the_cpu():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)).double()
        optimizer = torch.optim.AdamW(model.parameters())
        model.to(device)
        for _ in range(3):
            inputs, labels = torch.randn(5, 4).double().to(device), torch.randint(3, (5,)).to(device)
            functional.cross_entropy(model(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return nn.utils.parameters_to_vector(model.parameters()).cpu()

    return torch.allclose(train("cuda"), train("cpu"))


@gives(("cpu", 2.0))
def gradients_return_to_the_cpu():
    x = torch.ones(4, requires_grad=True)
    (x.cuda() * 2).sum().backward()
    return str(x.grad.device), first(x.grad)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seen):
        context.seen = seen
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.seen.append(current_stream())
        result = torch.zeros(4, device=gradient.device)
        stall()
        return result.add_(gradient), None


def forward_on(side, x, seen):
    side.wait_stream(current_stream())
    with torch.cuda.stream(side):
        y = SlowBackward.apply(x, seen)
    current_stream().wait_stream(side)
    return y


@gives((True, True, 3.0))
def backward_runs_on_the_forward_stream():
    x, side, seen = ready(1.0).requires_grad_(), Stream(), []
    y = forward_on(side, x, seen)
    y.register_hook(lambda gradient: seen.append(current_stream()))
    (y * 3).sum().backward()
    return seen == [side, side], current_stream() == torch.cuda.default_stream(), first(x.grad.clone())


@gives(10.0)
def gradients_from_several_streams_add_up():
    x = ready(1.0).requires_grad_()
    shared = x * 2
    branches = [forward_on(Stream(), shared, []) * scale for scale in (1, 3)]
    (gradient,) = torch.autograd.grad(sum([*branches, shared]).sum(), x)
    return first(gradient.clone())


@gives(0.0)
def backward_orders_only_the_callers_stream():
    x, side = ready(1.0).requires_grad_(), Stream()
    x.grad = ready()
    with torch.cuda.stream(side):
        SlowBackward.apply(x, []).sum().backward()
    return first(x.grad.clone())


@gives([True, True])
def checkpointing_replays_dropout():
    same = []
    for reentrant in (False, True):
        x = ready(1.0, 64).requires_grad_()
        y = checkpoint(functional.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        same.append(torch.equal(x.grad, y))
    return same


@gives((["cuda:0"], 2.0))
def saved_tensors_can_be_offloaded():
    x, seen = ready(1.0).requires_grad_(), []

    def pack(tensor):
        seen.append(str(tensor.device))
        return tensor.device, tensor.cpu()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        y = x**2
    y.sum().backward()
    return seen, first(x.grad)


@gives(["bfloat16", "float32", "float32", "float32", "bfloat16", "float32", "float32", "float32"])
def autocast_follows_the_cuda_rules():
    layer, x = nn.Linear(4, 4).cuda(), ready(1.0)
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x)
        results = [y, y.softmax(0), y.sum(), functional.layer_norm(y, (4,)), y.relu(), y.norm()]
        results.append(torch.ones(2, 2) @ torch.ones(2, 2))
    results[2].backward()
    return [str(result.dtype).removeprefix("torch.") for result in (*results, layer.weight.grad)]


@gives((32768.0, True))
def a_grad_scaler_skips_an_overflow():
    weight, scaler = nn.Parameter(ready(1.0)), torch.amp.GradScaler()
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler.scale((weight * 1e38).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale(), first(weight) == 1


@gives([2.0, 1.0])
def a_solver_takes_pivots():
    matrix, right = torch.tensor([[2.0, 0], [0, 4]], device="cuda"), torch.full((2, 1), 4.0, device="cuda")
    return torch.linalg.ldl_solve(*torch.linalg.ldl_factor(matrix), right).flatten().tolist()
