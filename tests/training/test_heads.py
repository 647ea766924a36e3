"""A language model's head and loss as one block, against the model's own code."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.loss import loss_utils

from lightning_sp24 import Sparse24Session
from lightning_sp24.backends import estimate
from lightning_sp24.conversion.head import align_heads
from tests import models
from tests.core.test_mlp import relative_error
from tests.training.teachers import mixture

FAMILIES = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "with a bias": ("phi", {}),
    "capped": ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 16}),
    "divided": ("granite", {"logits_scaling": 0.25}),
    "multiplied": ("cohere", {"logit_scale": 3.0}),
}


def language_model(device, family="tied"):
    name, options = FAMILIES[family]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 203, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(name, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def batch(device):
    ids = torch.randint(2, 203, (3, 37), device=device)
    return {"input_ids": ids, "labels": ids.where(torch.rand(ids.shape, device=device) < 0.7, -100)}


def training(model, **options):
    """A session whose first step is sparse."""
    optimizer = models.standing_still(model.parameters())
    return Sparse24Session(model, optimizer, total_steps=4, **{"recipe": "speedup"} | options)


def call(model, inputs):
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        return model(**inputs)


def gradients(model, inputs, calls=1, loss_of=lambda output: output.loss):
    """The loss, and the mean gradients of the head's input and of its parameters."""
    head, seen = model.get_output_embeddings(), []

    def cut(module, args, output):
        output.last_hidden_state = output.last_hidden_state.detach().requires_grad_()
        seen.append(output.last_hidden_state)

    with model.model.register_forward_hook(cut):
        for _ in range(calls):
            (loss := loss_of(call(model, inputs))).backward()
    parameters = [part.grad / calls for part in head.parameters() if part.requires_grad]
    model.zero_grad()
    return loss, torch.stack([hidden.grad for hidden in seen]).mean(0), *parameters


def is_fused(loss):
    nodes = [loss.grad_fn]
    for _ in range(2):
        nodes = [source for node in nodes for source, _ in node.next_functions if source]
    return any("_Loss" in node.name() for node in nodes)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_the_models_own_and_its_gradients_are_unbiased(device, family):
    model, inputs = language_model(device, family), batch(device)
    if family == "divided":
        model.lm_head.requires_grad_(False)
        inputs["num_items_in_batch"] = torch.tensor(500)
    loss, *expected = gradients(model, inputs)
    with training(model):
        (found, *once), (_, *mean) = gradients(model, inputs), gradients(model, inputs, 16)
    assert found.item() == pytest.approx(loss.item(), rel=2e-3 if device == "cuda" else 1e-6)
    for one, many, exact in list(zip(once, mean, expected, strict=True))[:2]:
        assert 0.005 < relative_error(one, exact) < 0.12
        assert relative_error(many, exact) < 0.4 * relative_error(one, exact)
    assert all(relative_error(*pair) < 0.01 for pair in zip(once[2:], expected[2:], strict=True))
    assert not vars(model).keys() & {"_loss_function"}
    assert "forward" not in vars(model.lm_head)


def taught(device, family="tied"):
    """A student, a teacher that differs from it, and a batch."""
    model, teacher = (language_model(device, family) for _ in range(2))
    for network in (model, teacher):
        network.lm_head.weight.data *= 10
    return model, teacher.requires_grad_(False), batch(device)


def assert_unbiased(once, mean, expected):
    for one, many, exact in list(zip(once, mean, expected, strict=True))[:2]:
        assert 0.005 < relative_error(one, exact) < 0.6
        assert relative_error(many, exact) < 0.45 * relative_error(one, exact)


@pytest.mark.parametrize("family", ["tied", "with a bias", "capped"])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_so_are_those_of_the_divergence(device, family, is_aligned):
    model, teacher, inputs = taught(device, family)
    model.lm_head.requires_grad_(not is_aligned)
    del inputs["labels"]
    targets = call(teacher, inputs).logits.float().softmax(2)

    def in_torch(output):
        return F.kl_div(output.logits.float().log_softmax(2), targets, reduction="sum") / (3 * 37)

    loss, *expected = gradients(model, inputs, 1, in_torch)
    for network in (model, teacher) if is_aligned else ():
        align_heads(network)
        assert network.lm_head(torch.zeros(2, 32, device=device)).stride() == (256, 1)
    with training(model, distill=teacher) as session:
        (found, *once), (_, *mean) = (
            gradients(model, inputs, calls, lambda _: session.divergence()) for calls in (1, 16)
        )
    assert found.item() == pytest.approx(loss.item(), rel=0.02 if device == "cuda" else 1e-4)
    assert_unbiased(once, mean, expected)


@pytest.mark.parametrize("family", ["tied", "capped"])
def test_so_are_those_of_the_mixture(device, family):
    model, teacher, inputs = taught(device, family)
    targets, labels = call(teacher, inputs).logits[:, :-1], inputs["labels"][:, 1:]
    _, *expected = gradients(
        model, inputs, 1, lambda output: mixture(output.logits[:, :-1].float(), targets, labels)
    )
    with training(model, distill=teacher):
        once, mean = (gradients(model, inputs, calls)[1:] for calls in (1, 16))
    assert_unbiased(once, mean, expected)


def test_the_teachers_term_joins_a_fused_loss_of_other_logits_than_the_outputs(device):
    model, teacher, inputs = taught(device)
    labels = inputs.pop("labels")
    targets = call(teacher, inputs).logits[:, :-1]

    def in_torch(output):
        return mixture(output.logits[:, :-1].float(), targets, labels[:, 1:])

    def of_a_multiple(output):
        loss = model.loss_function(output.logits * 1.0, labels, 203)
        assert is_fused(loss)
        return session.distilled(loss)

    _, *expected = gradients(model, inputs, 1, in_torch)
    with training(model, distill=teacher) as session:
        _, *found = gradients(model, inputs, 24, of_a_multiple)
    assert max(map(relative_error, found, expected)) < 0.03


def test_the_estimate_along_rows_is_24_and_unbiased():
    matrix = torch.randn(5, 14)
    draws = torch.stack([estimate.along_rows(matrix) for _ in range(400)])
    assert ((draws[..., :12].unflatten(2, (3, 4)) != 0).sum(3) <= 2).all()
    assert relative_error(draws.mean(0), matrix) < 0.06


WATCHERS = {
    "a hook on the head": lambda model: model.lm_head.register_full_backward_hook(lambda *_: None),
    "a hook that changes the logits": lambda model: model.lm_head.register_forward_hook(
        lambda module, args, logits: logits.square()
    ),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_head_with_hooks_gets_the_exact_gradient(device, watcher):
    model, inputs = language_model(device), batch(device)
    WATCHERS[watcher](model)
    expected = gradients(model, inputs)
    with training(model):
        found = gradients(model, inputs)
    assert max(map(relative_error, found, expected)) < (0.015 if device == "cuda" else 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"recipe": "dense"}, {"weight_grad": "exact"}, {"exclude": "lm_head"}, {"layers": "*.mlp"}],
    ids=str,
)
def test_so_does_one_that_is_to_take_no_estimate(device, options):
    model, inputs = language_model(device), batch(device)
    expected = gradients(model, inputs)
    with training(model, **options):
        found = gradients(model, inputs)
    assert max(map(relative_error, found, expected)) < (0.015 if device == "cuda" else 1e-6)
    assert is_fused(found[0]) == (device == "cuda" and "exclude" not in options)


@pytest.mark.gpu
def test_logits_in_fp32_get_the_models_own_loss():
    model, inputs = language_model("cuda"), batch("cuda")
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.float())
    with training(model, backend="native"):
        assert not is_fused(call(model, inputs).loss)


def test_the_logits_keep_their_place_in_the_graph(device):
    model, inputs = language_model(device), batch(device)

    def uses_of_the_logits():
        outputs = [call(model, inputs) for _ in range(3)]
        outputs[0].logits.retain_grad()
        outputs[0].loss.backward()
        (asked,) = torch.autograd.grad(outputs[1].loss, outputs[1].logits)
        model.zero_grad()
        (outputs[2].loss + outputs[2].logits.float().square().mean()).backward()
        return outputs[2].loss, outputs[0].logits.grad, asked, model.model.norm.weight.grad.clone()

    expected = uses_of_the_logits()
    with training(model):
        found = uses_of_the_logits()
    assert is_fused(found[0])
    errors = list(map(relative_error, found, expected))
    assert max(errors[:3]) < (0.015 if device == "cuda" else 1e-6)
    assert errors[3] < 0.15


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_loss_that_is_kept_after_backward_holds_no_hidden_states(has_labels):
    model, inputs, seen = language_model("cpu"), batch("cpu"), []
    model.model.norm.register_forward_hook(lambda *call: seen.append(weakref.ref(call[2])))
    with training(model):
        loss = model(**inputs).loss if has_labels else model(inputs["input_ids"]).logits.sum()
        loss.backward()
        assert seen[0]() is None


def test_only_the_known_loss_is_replaced_and_only_in_training(monkeypatch):
    model, inputs = language_model("cpu"), batch("cpu")
    model.loss_function = compiled = torch.compile(model.loss_function, backend="eager")
    with training(model):
        assert is_fused(call(model, inputs).loss)
        assert copy.deepcopy(model).loss_function is compiled
        with pytest.raises(RuntimeError, match="out of bounds"):
            call(model, inputs | {"labels": inputs["input_ids"] + 203})
    assert model.loss_function is compiled

    model = language_model("cpu")
    with training(model):
        assert pickle.loads(pickle.dumps(model)).loss_function is loss_utils.ForCausalLMLoss
        monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda logits, *_: logits.sum())
        outputs = call(model, inputs)
        assert outputs.loss == outputs.logits.sum()
