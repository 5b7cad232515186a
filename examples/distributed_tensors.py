"""Trains one model in three ways: in this process, data-parallel, and as a two-stage pipeline.

There are no actors here. The script is ordinary torch code, whose tensors live on the procs.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from mesh_client import ProcMesh, this_host
from mesh_client.tensor import inspect

STEPS, ROWS, FEATURES, HIDDEN = 20, 64, 8, 32
MICROBATCHES, LEARNING_RATE = 4, 0.1

Weights = dict[str, Tensor]


def first_stage() -> nn.Module:
    """Return the model's hidden layer."""
    return nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh())


def last_stage() -> nn.Module:
    """Return the model's output layer."""
    return nn.Linear(HIDDEN, 1)


def new_model(first: nn.Module, last: nn.Module, weights: Weights) -> nn.Module:
    """Join the stages, and copy `weights` to wherever each of them lives."""
    model = nn.Sequential(first, last)
    model.load_state_dict(weights)
    return model


def train_here(weights: Weights, inputs: Tensor, targets: Tensor) -> list[float]:
    """Return each step's loss, with no procs."""
    model, losses = new_model(first_stage(), last_stage(), weights), []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def own_rows(procs: ProcMesh, local: Tensor) -> Tensor:
    """Give each proc its part of a local tensor's rows."""
    count = len(local) // procs.size("dp")
    return local.index_select(0, procs.rank_tensor("dp") * count + torch.arange(count))


def train_data_parallel(
    procs: ProcMesh, weights: Weights, inputs: Tensor, targets: Tensor
) -> list[float]:
    """Each proc has the whole model and a part of the batch, and they average their gradients."""
    with procs.activate():
        model, losses = new_model(first_stage(), last_stage(), weights), []
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        inputs, targets = own_rows(procs, inputs), own_rows(procs, targets)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = mse_loss(model(inputs), targets)
            loss.backward()
            for parameter in model.parameters():
                parameter.grad.reduce_("dp", "avg")
            optimizer.step()
            losses.append(loss.detach().reduce("dp", "avg"))
    return [loss.item() for loss in inspect(losses)]


def train_pipelined(
    procs: ProcMesh, weights: Weights, inputs: Tensor, targets: Tensor
) -> list[float]:
    """Each proc has one stage. Activations go forward by `to_mesh`, and gradients come back."""
    front, back = procs.slice(stage=0), procs.slice(stage=1)
    with front.activate():
        first = first_stage()
    with back.activate():
        last = last_stage()
        model, losses = new_model(first, last, weights), []
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        for _ in range(STEPS):
            optimizer.zero_grad()
            # The script does not wait, so the first stage runs ahead of the last.
            outputs = [last(first(part).to_mesh(back)) for part in inputs.chunk(MICROBATCHES)]
            loss = mse_loss(torch.cat(outputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return [loss.item() for loss in inspect(losses)]


def main() -> None:
    """Print the three ways' losses, and fail unless they match."""
    torch.manual_seed(0)
    inputs = torch.randn(ROWS, FEATURES)
    targets = inputs @ torch.randn(FEATURES, 1) / FEATURES**0.5
    weights = nn.Sequential(first_stage(), last_stage()).state_dict()
    procs = this_host().spawn_procs({"dp": 2})

    single = train_here(weights, inputs, targets)
    parallel = train_data_parallel(procs, weights, inputs, targets)
    pipelined = train_pipelined(procs.rename(dp="stage"), weights, inputs, targets)

    print("step  one process  data-parallel  pipelined")
    for step, losses in enumerate(zip(single, parallel, pipelined, strict=True)):
        print("{:4}  {:11.6f}  {:13.6f}  {:9.6f}".format(step, *losses))
    torch.testing.assert_close([parallel, pipelined], [single, single], rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    main()
