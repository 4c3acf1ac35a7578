"""A loop that would silently train otherwise than it reads is refused."""

import pytest
import torch
from crew import backward, join, mlp, train

import starling

LIARS = '[protocol]\nkind = "sync"\n[aggregation]\nrule = "median"\nbyzantine = 1\n'


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def joins_with(make):
    return lambda model: join(0, model, optimizer=make(model))


def steps_its_own(model):
    optimizer = sgd(model)
    with join(0, model) as worker:
        worker.step(backward(model, worker))
        optimizer.step()


def has_two_optimizers(model):
    first, second = sgd(model[0]), sgd(model[2])
    with join(0, model, optimizer=first) as worker:
        backward(model, worker)
        second.step()


def brings_a_used_scheduler(model):
    scheduler = torch.optim.lr_scheduler.StepLR(sgd(model), 1)
    scheduler.optimizer.step()
    scheduler.step()
    join(0, model, scheduler=scheduler)


def does(action):
    def loop(model):
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model[0].bias.requires_grad_(False)
        with join(0, model, optimizer=optimizer, scheduler=scheduler) as worker:
            backward(model, worker)
            action(model, optimizer, scheduler, worker)
            train(model, worker)

    return loop


CASES = {
    "RMSprop cannot be carried": (
        joins_with(lambda own: torch.optim.RMSprop(own.parameters())),
        {},
    ),
    "AdamW with amsgrad cannot": (
        joins_with(lambda own: torch.optim.AdamW(own.parameters(), amsgrad=True)),
        {},
    ),
    "cannot set the server's learning rate": (joins_with(sgd), {"tables": LIARS, "workers": 4}),
    "has no effect, since your own": (joins_with(sgd), {"tables": "[optimizer]\nlr = 0.5"}),
    "that is not the model's": (joins_with(lambda _: sgd(mlp())), {}),
    "was not given that optimizer": (steps_its_own, {}),
    "steps 2.weight, but.*starling.attach": (has_two_optimizers, {}),
    "has taken 1 steps already": (brings_a_used_scheduler, {}),
    "takes the place of optimizer.step": (does(lambda m, optimizer, s, w: optimizer.step()), {}),
    "Starling steps the scheduler": (does(lambda m, o, scheduler, w: scheduler.step()), {}),
    "0.bias was frozen at the start.*starling.attach": (
        does(lambda model, o, s, w: model.requires_grad_()),
        {},
    ),
    "no parameter has a gradient": (
        does(lambda m, o, s, worker: [worker.step(), worker.step()]),
        {},
    ),
    "cannot be named 'step'": (does(lambda m, o, s, worker: worker.log(step=1)), {}),
    "nowhere": (lambda model: starling.join("cluster.toml", model, node="nowhere"), {}),
    "run.stpes": (lambda model: join(0, model, settings={"run.stpes": 3}), {}),
}


def attempt(message):
    with pytest.raises(starling.SetupError, match=message):
        CASES[message][0](mlp())


@pytest.mark.parametrize("message", CASES)
def test_it_is_refused(crew, message):
    crew.file(5, **{"workers": 1} | CASES[message][1])
    crew.start(attempt, message).ends()


def slip(does_slip):
    model = mlp()
    with join(0, model) as worker, torch.no_grad():
        for index, _ in enumerate(worker.batches(range(3))):
            if does_slip and index < 150:
                continue
            with torch.enable_grad():
                worker.step(backward(model, worker))


@pytest.mark.parametrize("does_slip", [False, True])
def test_a_missing_step_gets_a_warning(crew, does_slip):
    crew.file(120, workers=1)
    log = crew.start(slip, does_slip).ends().log
    assert log.count("without a step") == does_slip


def again():
    model = mlp()
    with join(0, model) as worker:
        train(model, worker)
    with pytest.raises(starling.SetupError, match="overwrite=True"):
        join(0, model)
    with join(0, model, resume=True, settings={"run.steps": 8}) as worker:
        assert worker.steps == 5
        train(model, worker)
    return worker.steps


def test_a_finished_run_is_kept_and_can_be_lengthened(crew):
    crew.file(5, workers=1)
    assert crew.start(again).result() == 8


def diverge():
    model = mlp()
    with pytest.raises(starling.RunFailed, match="diverged"), join(0, model) as worker:  # noqa: PT012
        while worker.running:
            model(torch.full((1, 8), torch.nan)).sum().backward()
            worker.step()


def test_a_failed_run_is_an_exception(crew, lab):
    crew.file(5, workers=1)
    crew.start(diverge).ends()
    assert lab.summary()["status"] == "failed"


def write_on_the_servers_node(rank):
    model = mlp()
    with join(rank, model) as worker:
        while worker.running:
            model[0].bias.data += rank == 0
            worker.step(backward(model, worker))


def test_a_mistake_on_the_servers_node_ends_the_others_too(crew):
    crew.file(10**6)
    jobs = [crew.start(write_on_the_servers_node, rank) for rank in range(2)]
    assert all("the loop has changed 0.bias" in job.ends(1).log for job in jobs)
