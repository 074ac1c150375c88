"""`init_weights` in one process. `tests/parallel/test_sharded_memory.py` has it on several."""

import json

import pytest
import torch
from torch import nn

import truestep as ts
from support import language_models, tiny
from support.tiny import assert_identical


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def reset(module):
    getattr(module, "reset_parameters", lambda: None)()


def test_a_meta_network_needs_it():
    with pytest.raises(ts.InputError, match=r"0\.bias is on the meta device.*init_weights"):
        tiny.trainer_for(on_meta(tiny.mlp))


def test_the_seed_decides_the_values_and_the_callers_generator_stays():
    networks = [on_meta(tiny.mlp) for _ in range(3)]
    for network, seed in zip(networks, (1, 1, 2), strict=True):
        state = torch.rand(1), torch.get_rng_state()
        tiny.trainer_for(network, init_weights=reset, seed=seed)
        assert torch.get_rng_state().equal(state[1])
    assert_identical(networks[0].state_dict(), networks[1].state_dict())
    assert not networks[0][0].weight.equal(networks[2][0].weight)


def test_a_tensor_that_the_function_leaves_out_is_named():
    def only_linear(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()

    with pytest.raises(ts.InputError, match=r"no values to 1\.weight, of a BatchNorm1d"):
        tiny.trainer_for(on_meta(tiny.mlp, batchnorm=True), init_weights=only_linear)


def test_a_file_trains_as_the_network_that_it_came_from(tmp_path):
    real, network = tiny.mlp(batchnorm=True), on_meta(tiny.mlp, batchnorm=True)
    saved = {k: v for k, v in real.state_dict().items() if "num_batches" not in k}
    torch.save(saved, tmp_path / "weights.pt")
    tiny.trainer_for(network, init_weights=tmp_path / "weights.pt").train(1, tiny.batches(3))
    tiny.trainer_for(real).train(1, tiny.batches(3))
    assert_identical(network.state_dict(), real.state_dict())


def test_a_file_that_does_not_fit_is_refused_before_the_network_has_memory(tmp_path):
    torch.save(tiny.mlp()[:1].state_dict(), tmp_path / "weights.pt")
    network = on_meta(tiny.mlp)
    with pytest.raises(ts.InputError, match=r"(?s)does not fit.*4\.weight"):
        tiny.trainer_for(network, init_weights=tmp_path / "weights.pt")
    assert network[0].weight.is_meta


def test_what_has_values_already_may_be_missing_from_the_file(tmp_path):
    real, network = tiny.mlp(), on_meta(tiny.mlp)
    torch.save(real[:1].state_dict(), tmp_path / "weights.pt")
    network[4] = tiny.mlp()[4]
    tiny.trainer_for(network, init_weights=tmp_path / "weights.pt")
    assert_identical(network.state_dict(), real.state_dict())


def test_a_buffer_that_no_file_holds_is_named(tmp_path):
    torch.save(tiny.mlp().state_dict(), tmp_path / "weights.pt")
    network = on_meta(tiny.mlp)
    network[0].register_buffer("mask", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ts.InputError, match=r"no values to 0\.mask"):
        tiny.trainer_for(network, init_weights=tmp_path / "weights.pt")


def test_a_hugging_face_model_initialises_itself():
    network = on_meta(language_models.model)
    optimizer = language_models.sgd(network)
    ts.create_trainer(network, None, optimizer, init_weights=network._init_weights, device="cpu")
    assert_identical(dict(network.named_buffers()), dict(language_models.model().named_buffers()))
    assert 0.3 < network.lm_head.weight.std() < 0.5


def test_load_weights_reads_a_hugging_face_folder_of_several_files(tmp_path):
    real, network = language_models.model(), language_models.model(initializer_range=0.1)
    real.save_pretrained(tmp_path, max_shard_size=1500)
    ts.load_weights(network, tmp_path)
    assert_identical(network.state_dict(), real.state_dict())

    index = tmp_path / "model.safetensors.index.json"
    for text in (json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}), "[]", "{"):
        index.write_text(text)
        with pytest.raises(ts.InputError, match=r"index\.json"):
            ts.load_weights(network, tmp_path)
