"""Torch code gives on a mesh what it gives eagerly, or is refused."""

import asyncio
import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mesh_client import ActorError
from mesh_client.tensor import DataDependentError, Tensor, get_active_mesh, inspect, no_mesh, remote
from mesh_client.tensor.modes import default_dtype
from support import WAIT, tensor_grid
from support.custom_operator import triple
from support.tensor_grid import ranks, shards

grid = tensor_grid.grid


def test_factories_follow_the_innermost_block(grid):
    top = grid.slice(row=0)
    with grid.activate():
        with top.activate():
            inner, local = torch.ones(1), inspect(torch.ones(1)) + 1
            assert get_active_mesh() == top
        outer = torch.tensor([1, 2])
        with no_mesh.activate(), pytest.raises(ValueError, match="no mesh is active"):
            get_active_mesh()
    assert (inner.mesh, outer.mesh, type(local)) == (top, grid, torch.Tensor)
    assert repr(outer) == (
        "Tensor(shape=(2,), dtype=torch.int64, device=cpu, mesh={row: 2, col: 2})"
    )


def test_a_block_belongs_to_its_task(grid):
    async def main():
        entered, seen = asyncio.Event(), asyncio.Event()

        async def inside():
            with grid.activate():
                entered.set()
                await seen.wait()
                return type(torch.ones(1))

        async def outside():
            await entered.wait()
            seen.set()
            return type(torch.ones(1))

        return await asyncio.gather(inside(), outside())

    assert asyncio.run(main()) == [Tensor, torch.Tensor]


def _views():
    x = torch.arange(12.0).reshape(3, 4)
    x.t()[1:3].mul_(2)
    x[0, 0], x[[1, 2], [3, 3]] = 7, -1.0
    x[x > 15] = 0
    return x, x.as_strided((2, 2), (1, 2), 3), *x.chunk(2, 1)


def _reshaped_in_place():
    x, out = torch.arange(6.0).reshape(2, 3), torch.empty(0)
    torch.add(x.t_().unsqueeze_(0), 1, out=out)
    return x, out, out.sum(1), torch.arange(4).resize_(2).reshape(2, 1)


def _complex():
    z = torch.complex(torch.ones(2), torch.arange(2.0)).conj()
    return z.imag + 0, torch.view_as_real(z.resolve_conj()), z * z


def _promotion():
    x = torch.arange(3)
    return x + 1, x + 1.5, x + True, (x > 0) + True, (x > 0) + 1, *x.sort(descending=True)


def _in_inference_mode():
    with torch.inference_mode():
        x = torch.nn.functional.linear(torch.ones(2, 3), torch.ones(4, 3)).relu_().flatten()
        return x, torch.full((1,), x.sum().item() * bool(x[0]))


def _given_back_in_inference_mode():
    with torch.inference_mode():
        x, kept = torch.arange(6.0).reshape(2, 3), torch.arange(6.0).reshape(3, 2)
        y, z = x.float().t_(), torch.dropout(kept, 0.5, train=False).t_()
        return x, y, x.double(), kept, z, x + kept.t()


def _split_at_a_tensor():
    x, at = torch.arange(12.0, requires_grad=True), torch.tensor([1, 3])
    parts = torch.tensor_split(x.view(2, 6), at, dim=1)
    parts[1].sum().backward()
    with torch.inference_mode():
        more = x.detach().tensor_split(at + 1)
    return *parts, *more, *x.tensor_split(at[1]), x.grad


def _sharing():
    x = torch.zeros(4)
    answers = [x.is_set_to(other) for other in (x, x.view(4), x[1:], x.clone())]
    return torch.tensor(answers), torch.arange(6)[2:].as_strided((2,), (1,), 1)


def _with_another_default_dtype():
    with default_dtype(torch.float64):
        whole = torch.arange(4) + (1 << 24)
        return torch.linspace(0, 1, 4), whole / 3, whole.sqrt(), whole > 16777216.5, whole * 0.1


def _rarer_promotions():
    with default_dtype(torch.float64):
        whole = torch.arange(4) + (1 << 24)
        odd, out = whole % 2 == 1, torch.empty(4)
        torch.div(whole, 3, out=out)
        filled = (
            whole.masked_fill(odd, 1.5),
            odd.masked_fill(odd, 0.0),
            whole.clone().gt_(2**24 + 0.5),
        )
        return out, *filled, whole.logsumexp(0), *torch._foreach_div([whole, out], 3), whole * 1j


def _compiled():
    function = torch.compile(lambda x: x.sin() * 2 + torch.ones(3), backend="eager")
    return function(torch.arange(3.0)), function(torch.ones(3))


def _seeded():
    torch.manual_seed(3)
    layer, state = torch.nn.Linear(3, 2), torch.get_rng_state()
    with torch.random.fork_rng():
        forked = torch.randn(20)
    first, order = torch.randn(20), torch.randperm(9)
    torch.set_rng_state(state)
    again = torch.randn(20)
    torch.set_rng_state(torch.Generator().manual_seed(4).get_state())
    return layer.weight, layer.bias, forked, first, order, again, torch.rand(2)


def _norms_under_autocast():
    nn = torch.nn
    torch.manual_seed(5)
    norms = nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)
    model = nn.Sequential(*(each for norm in norms for each in (nn.Linear(4, 4), norm)))
    with torch.autocast("cpu"):
        loss = model(torch.randn(8, 4)).float().pow(3).sum()
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "program",
    [
        _views,
        _reshaped_in_place,
        _complex,
        _promotion,
        _in_inference_mode,
        _given_back_in_inference_mode,
        _split_at_a_tensor,
        _sharing,
        _with_another_default_dtype,
        _rarer_promotions,
        _compiled,
        _seeded,
    ],
)
def test_a_program_gives_what_eager_torch_does(grid, program):
    with grid.activate():
        distributed = program()
    eager = program()
    assert [(each.shape, each.dtype) for each in distributed] == [
        (each.shape, each.dtype) for each in eager
    ]
    torch.testing.assert_close(inspect(distributed, row=1), eager, rtol=0, atol=0)


def test_common_operators_leave_the_default_dtype_of_other_actors_alone(grid):
    def forbid_changes():
        torch.set_default_dtype, torch.kept = None, torch.set_default_dtype

    def allow_changes():
        torch.set_default_dtype = vars(torch).pop("kept")

    with grid.activate():
        remote(forbid_changes).call().get(WAIT)
        try:
            distributed = _with_another_default_dtype()
        finally:
            remote(allow_changes).call().get(WAIT)
    torch.testing.assert_close(inspect(distributed), _with_another_default_dtype(), rtol=0, atol=0)


def test_norms_have_their_gradients_under_autocast(grid):
    with grid.activate():
        distributed = _norms_under_autocast()
    torch.testing.assert_close(inspect(distributed), _norms_under_autocast(), rtol=1e-2, atol=1e-3)


def test_a_local_operand_is_copied_when_it_is_used(grid):
    local = torch.ones(2)
    total = ranks(grid) + local
    local.zero_()
    assert shards(total) == [[n, n] for n in (1, 2, 3, 4)]
    with pytest.raises(RuntimeError, match="into a local tensor"):
        local.add_(total)


def test_a_generator_gives_every_proc_the_same_fresh_numbers(grid):
    generator = torch.Generator().manual_seed(0)
    with grid.activate():
        first, second = (torch.rand(3, generator=generator) for _ in range(2))
    assert first.tolist() != second.tolist()


def _model():
    nn = torch.nn
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 2)
    return nn.Sequential(*layers).double()


def _train(model, optimizer, batch):
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), torch.tensor([0, 1, 1])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_module_trains_as_it_does_in_one_process(grid, foreach):
    local, batch = _model(), torch.rand(3, 2, 4, dtype=torch.float64)
    with grid.activate():
        model = copy.deepcopy(_model())
        model.load_state_dict(local.state_dict())
        state = _train(model, torch.optim.AdamW(model.parameters(), foreach=foreach), batch)
    expected = _train(local, torch.optim.AdamW(local.parameters(), foreach=foreach), batch)
    torch.testing.assert_close(inspect(state, col=1), expected)


def test_an_lstm_keeps_its_workspace_for_the_backward_pass(grid):
    def gradient(lstm):
        lstm(torch.ones(2, 1, 3))[0].sum().backward()
        return lstm.weight_hh_l0.grad

    local = torch.nn.LSTM(3, 4)
    with grid.activate():
        lstm = torch.nn.LSTM(3, 4)
        lstm.load_state_dict(local.state_dict())
        distributed = gradient(lstm)
    torch.testing.assert_close(inspect(distributed), gradient(local))


def test_a_value_is_read_only_where_all_procs_agree(grid):
    with grid.activate():
        same = torch.full((), 2.5)
        assert (same.item(), f"{same:.2f}", bool(same > 3)) == (2.5, "2.50", False)
        assert torch.equal(same, same) and (same * torch.nan).isnan()
        counter = torch.tensor(1)
        counter.view(1).add_(2)
        assert counter.item() == 3
    with pytest.raises(RuntimeError, match=r"item\(\) has no single value.*fetch_shard"):
        grid.rank_tensor("col").item()


@pytest.mark.parametrize("use", [torch.nonzero, torch.unique, lambda x: x[x > 0], torch.bincount])
def test_a_shape_that_depends_on_data_is_refused(grid, use):
    with grid.activate(), pytest.raises(DataDependentError, match="@remote"):
        use(torch.arange(3))


def test_a_split_needs_indices_that_all_procs_agree_on(grid):
    with grid.activate(), pytest.raises(RuntimeError, match="no single value"):
        torch.ones(4).tensor_split(ranks(grid).view(1))


def test_an_explicit_offset_is_refused_where_propagate_got_the_offset_wrong(grid):
    with grid.activate():
        x = torch.arange(4)
    right = remote(lambda x: x[2:], propagate="mocked")(x)
    wrong = remote(lambda x: x[2:], propagate=lambda x: x.new_empty(2))(x)
    assert right.as_strided((1,), (1,), right.storage_offset()).tolist() == [2]
    assert wrong.as_strided((1,), (1,)).tolist() == [2]
    with pytest.raises(ActorError, match="starts at element 2 of its storage"):
        inspect(wrong.as_strided((1,), (1,), wrong.storage_offset()))


def test_a_shape_error_is_raised_at_once_and_not_logged(grid, caplog, capfd):
    with grid.activate(), pytest.raises(RuntimeError, match="dim"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert "Traceback" not in caplog.text + capfd.readouterr().err


def _checkpointed(reentrant):
    torch.manual_seed(1)
    x = torch.ones(32, requires_grad=True)
    return x, checkpoint(torch.nn.Dropout(), x, use_reentrant=reentrant) * torch.rand(32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(grid, reentrant):
    def program():
        x, y = _checkpointed(reentrant)
        y.sum().backward()
        return x.grad, torch.rand(3)

    with grid.activate():
        distributed = program()
    torch.testing.assert_close(inspect(distributed, row=1), program(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_cannot_rewind_the_procs_refuses_to_draw(grid, reentrant):
    with grid.activate():
        x, inside = _checkpointed(reentrant)
    outside = checkpoint(torch.nn.Dropout(), x, use_reentrant=reentrant)
    with pytest.raises(NotImplementedError, match="checkpoint cannot repeat"):
        inside.sum().backward()
    with grid.activate(), pytest.raises(NotImplementedError, match="checkpoint cannot repeat"):
        outside.sum().backward()


def test_each_proc_has_a_random_state_of_its_own_until_a_block_seeds_it(grid):
    with grid.activate():
        torch.seed()
        state, first = torch.get_rng_state(), torch.rand(2)
        torch.set_rng_state(state)
        again = torch.rand(2)
        with grid.slice(row=0).activate():
            torch.manual_seed(0)
        partly = shards(torch.rand(2, dtype=torch.float64))
    assert shards(first) == shards(again) and shards(first)[0] != shards(first)[1]
    assert partly[0] == partly[1] != partly[2] != partly[3]
    assert type(torch.get_rng_state()) is torch.Tensor


def test_a_remote_function_runs_under_the_scripts_autocast_and_default_dtype(grid):
    made = remote(lambda: (torch.ones(1, 1).float() @ torch.ones(1, 1).float(), torch.ones(1)))
    with grid.activate():
        with torch.autocast("cpu"), default_dtype(torch.float64):
            assert [each.dtype for each in made()] == [torch.bfloat16, torch.float64]
        assert [each.dtype for each in made()] == [torch.float32] * 2


@pytest.mark.parametrize("propagate", [None, "cached", "mocked"])
def test_a_gradient_through_a_remote_function_is_refused_and_not_dropped(grid, propagate):
    with grid.activate():
        weight = torch.ones(2, requires_grad=True)
        double = remote(lambda x: x * 2, propagate=propagate)
        captured = remote(lambda: weight * 2, propagate=None)
        for result in (double(weight), captured()):
            with pytest.raises(NotImplementedError, match=r"no gradient flows through .*lambda"):
                (result + weight).sum().backward()
        weight.grad = None
        (double(weight).detach() * double(weight.detach()) * weight).sum().backward()
    assert weight.grad.tolist() == [4, 4]


def test_autograd_notices_what_a_remote_function_changes(grid):
    add = remote(lambda into, x: into.add_(x).sum().long(), propagate="mocked")
    with grid.activate():
        weight, total = torch.ones(2, requires_grad=True), torch.zeros(2)
        add(total, weight)
        with pytest.raises(NotImplementedError, match="no gradient flows"):
            total.sum().backward()
        square = weight * weight
        add(weight, torch.ones(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            square.sum().backward()


def test_a_change_in_place_that_a_slice_of_the_mesh_would_hide_from_autograd_is_refused(grid):
    with grid.activate():
        weight = torch.ones(2, requires_grad=True)
        kept, whole = weight.slice_mesh(row=0), weight * 1
        part = whole.slice_mesh(row=0)
        with pytest.raises(RuntimeError, match="in-place change to a slice_mesh view"):
            part[:1].mul_(2)
        whole.mul_(2)
        with pytest.raises(RuntimeError, match="in-place change to a slice_mesh view"):
            part.sum()
        with torch.no_grad():
            weight.mul_(3)
        (kept * kept).sum().backward()
    assert shards(weight.grad) == [[6, 6], [6, 6], [0, 0], [0, 0]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_local_tensor_refuses_distributed_data(grid, mode):
    with mode():
        local = torch.nn.Parameter(torch.zeros(()))
        with pytest.raises(RuntimeError, match=r"cannot become the \.data of a local one"):
            local.data = ranks(grid).float()
        local.data = torch.ones(2)
    assert local.tolist() == [1, 1]


class Unwelcome(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return int, ("no number",)

    def detach(self):
        return self


def test_an_argument_that_cannot_be_unpickled_spoils_only_its_operator(grid):
    argument = torch.ones(2).as_subclass(Unwelcome)
    with grid.activate(), torch._C.DisableTorchFunctionSubclass():
        before = torch.ones(2)
        spoiled, after = before + argument, before * 2
    with pytest.raises(ActorError, match=r"(?s)aten.add.*no number"):
        inspect(spoiled)
    assert after.tolist() == [2, 2]


def test_inference_mode_takes_views_of_older_tensors(grid):
    with grid.activate():
        x = torch.arange(4.0).view(2, 2)
        with torch.inference_mode():
            x.t()[0].add_(10)
            assert shards(x.slice_mesh(row=0, col=0)) == [[[10, 1], [12, 3]]]


def test_procs_import_the_module_of_a_custom_operator(grid):
    with grid.activate():
        tripled = triple(torch.ones(2))
    assert inspect(tripled).tolist() == [3.0, 3.0]
