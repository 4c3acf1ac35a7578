"""`[model] init`."""

import json

import pytest
import torch
from crew import assert_same, join
from safetensors.torch import load_file, save_file
from torch import nn

import starling


def tied(seed, is_frozen=True):
    """The first two layers share a weight."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    model[:2].requires_grad_(not is_frozen)
    return model


def values_of(seed, without=()):
    state = tied(seed).state_dict()
    return {name: own.clone() for name, own in state.items() if name not in without}


def start_of(rank, is_frozen=True, **keywords):
    """The model as `join` leaves it, or the error."""
    model = tied(rank, is_frozen)
    try:
        with join(rank, model, **keywords) as worker:
            first = {name: own.clone() for name, own in model.state_dict().items()}
            while worker.running:
                model(torch.ones(4)).backward()
                worker.step()
    except starling.Error as refusal:
        return str(refusal)
    return first


def with_init(crew, path, **layout):
    tables = f'[model]\nkind = "external"\ninit = "{path}"\n'
    crew.file(2, tables + ("" if "peers" in layout else '[protocol]\nkind = "sync"'), **layout)


def save_shards(folder, tensors):
    folder.mkdir()
    homes = {name: f"model-0000{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == shard}, folder / shard)
    index = json.dumps({"metadata": {}, "weight_map": homes}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    ("path", "without", "is_frozen", "layout"),
    [
        ("base", ["0.weight"], True, {}),
        ("base/model.safetensors.index.json", [], True, {"peers": 2}),
        ("base", ["1.weight"], False, {}),
    ],
    ids=["frozen", "peers", "trained"],
)
def test_shards_give_frozen_and_tied_tensors_too(crew, lab, path, without, is_frozen, layout):
    halved = {name: own.bfloat16() for name, own in values_of(7, without).items()}
    save_shards(lab.folder / "base", halved)
    with_init(crew, path, **layout)
    for start in crew.results(2, start_of, is_frozen):
        assert_same(start, {name: own.bfloat16().float() for name, own in values_of(7).items()})


def refusals():
    messages = []
    for more in ({"extra": torch.ones(1)}, {"0.bias": torch.ones(5)}, {"1.weight": torch.eye(4)}):
        save_file(values_of(7) | more, "start.safetensors")
        messages += [start_of(0, is_frozen) for is_frozen in (True, False)]
    return messages


def test_whatever_would_not_be_used_is_an_error(crew):
    with_init(crew, "start.safetensors", workers=1)
    flaws = 2 * ["no use for its tensor extra"] + 2 * ["0.bias has the shape [5]"]
    flaws += ["no use for its tensor 1.weight", "0.weight and 1.weight differ"]
    for message, flaw in zip(crew.start(refusals).result(), flaws, strict=True):
        assert "model.init" in message
        assert flaw in message


def test_a_worker_without_the_file_cannot_train_on_other_frozen_values(crew, lab):
    save_file(values_of(7), lab.folder / "start.safetensors")
    with_init(crew, "start.safetensors", workers=1, hub=True)
    crew.start(start_of, 0, settings={"model.init": "only/on/the/server"})
    crew.hub().fails(2, "frozen tensor 0.bias", "every worker's machine")


def test_a_saved_model_is_not_put_on_other_frozen_tensors_than_its_own(crew, lab):
    save_file(values_of(7), lab.folder / "start.safetensors")
    with_init(crew, "start.safetensors", workers=1)
    crew.results(1, start_of)
    with_init(crew, "out/model.safetensors", workers=1)
    assert "load them in your script" in crew.results(1, start_of, out="wrong")[0]
    assert_same(crew.start(frozen_part_from_seed, 7).result(), tied(7)[:2].state_dict())


def frozen_part_from_seed(seed):
    model = tied(seed)
    with join(0, model, out="right") as worker:
        model(torch.ones(4)).backward()
        worker.step()
    return model[:2].state_dict()


def test_a_run_can_start_from_the_model_that_it_overwrites(crew, lab):
    crew.file(2, '[protocol]\nkind = "sync"')
    crew.results(2, start_of, False)
    earlier = load_file(lab.out / "model.safetensors")
    with_init(crew, "out/model.safetensors")
    for start in crew.results(2, start_of, False, overwrite=True):
        assert_same(start, earlier | {"1.weight": earlier["0.weight"]})
    assert_same(load_file(lab.out / "previous/1/model.safetensors"), earlier)
    assert load_file(lab.out / "model.safetensors")["2.bias"] != earlier["2.bias"]
