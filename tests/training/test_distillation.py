"""`distill`, against its objective written out in plain torch."""

import copy
import pickle

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session, Sparse24TrainerCallback
from lightning_sp24.training.distillation import losses
from tests import models, oracle
from tests.callbacks import runs

DENSE_AT_FIRST = [Phase(1)]
"""So the first step's gradient can be compared with a plain model's."""
TINY = {"vocab_size": models.VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = TINY | {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama(seed=0, **overrides):
    torch.manual_seed(seed)
    return models.llama(num_hidden_layers=1, initializer_range=0.2, **overrides)


def bert(seed=0, kind=transformers.BertForSequenceClassification, num_labels=3):
    torch.manual_seed(seed)
    return kind(transformers.BertConfig(**BERT, **NO_DROPOUT, num_labels=num_labels))


def t5(seed=0):
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def mixtral(seed=0):
    torch.manual_seed(seed)
    sizes = BERT | {"num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, output_router_logits=True)
    )


def classifier(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(models.mlp(), nn.BatchNorm1d(16), nn.Linear(16, 3))


def examples(classifies=False):
    """Of different lengths, and with a prompt that has no labels."""
    rows = []
    for i, it in enumerate(models.token_examples(8)):
        mask = (torch.arange(16) < 16 - i).long()
        labels = it["labels"].where((mask == 1) & (torch.arange(16) > i % 3), -100)
        labels = torch.tensor(i % 3) if classifies else labels
        rows.append({"input_ids": it["input_ids"], "attention_mask": mask, "labels": labels})
    return rows


def whole_batch(classifies=False):
    return next(iter(DataLoader(examples(classifies), 8)))


def mixture(student, teacher, labels):
    student, teacher, labels = (it[labels != -100] for it in (student, teacher.detach(), labels))
    logs = (F.log_softmax(it.double() / 2, -1) for it in (student, teacher))
    divergence = F.kl_div(*logs, reduction="batchmean", log_target=True)
    return F.cross_entropy(student, labels) / 3 + 2 / 3 * 4 * divergence


def expected_gradients(model, teacher, batch):
    model = copy.deepcopy(model)
    logits, labels = [it(**batch).logits for it in (model, teacher)], batch["labels"]
    if isinstance(model, transformers.LlamaForCausalLM):
        logits, labels = [it[:, :-1] for it in logits], labels[:, 1:]
    mixture(*logits, labels).backward()
    return [it.grad for it in model.parameters()]


class Noting(torch.optim.SGD):
    """Keeps each step's gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.0)
        self.seen = []

    def step(self, closure=None):
        loss = super().step(closure)
        self.seen.append([it.grad.clone() for it in self.param_groups[0]["params"]])
        return loss


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


def step_in_session(model, batch, loss_of=lambda _, output: output.loss, **options):
    optimizer = Noting(model.parameters())
    with Sparse24Session(model, optimizer, **{"schedule": DENSE_AT_FIRST} | options) as session:
        for _ in range(2):
            (loss := loss_of(session, model(**batch))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return optimizer.seen, loss, session


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heat", [1, 2])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_divergence_in_chunks_equals_it_whole(dtype, heat, backend, device, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_ENTRIES", 100)
    student, teacher = (3 * torch.randn(3, 7, 33, device=device).to(dtype) for _ in range(2))
    counted = torch.rand(3, 7, device=device) < 0.7
    student[~counted], teacher[..., 5] = torch.nan, -torch.inf
    exact = student.double().requires_grad_()
    target = F.softmax(teacher[counted].double() / heat, -1)
    own = F.log_softmax(exact[counted] / heat, -1)
    expected = heat**2 * F.kl_div(own, target, reduction="sum")
    ours = losses.divergence(student.requires_grad_(), teacher, counted, heat, backend)
    (ours / 3 + expected / 3).backward()
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(student.grad, exact.grad.to(dtype))


@pytest.mark.parametrize("make", [llama, bert, t5])
def test_a_session_trains_on_the_mixture_and_reports_the_users_loss(make):
    model, teacher, batch = make(), make(1).train(), whole_batch(make is bert)
    expected, before = expected_gradients(model, teacher, batch), runs.weights(teacher)
    seen, loss, session = step_in_session(model, batch, distill=teacher)
    assert_close(seen[0], expected)
    assert loss.item() == pytest.approx(model(**batch).loss.item())
    assert session.stats["sp24/divergence"] > 0
    oracle.assert_same(runs.weights(teacher), before)
    assert teacher.training
    assert all(it.grad is None for it in teacher.parameters())
    assert not any(it._forward_hooks for it in model.modules())


@pytest.mark.parametrize("make", [llama, bert, t5, mixtral])
@pytest.mark.parametrize("recipe", ["sparse", "prune"])
def test_true_is_the_model_from_before_pruning_in_16_bits(make, recipe):
    batch, options = whole_batch(make is bert), {"recipe": recipe, "total_steps": 2}
    rounded, teacher = make().half(), make()
    teacher.load_state_dict(rounded.state_dict())
    (dense, sparse), _, session = step_in_session(make(), batch, distill=True, **options)
    assert_close(dense, step_in_session(make(), batch, **options)[0][0])
    if recipe == "sparse":  # with a teacher from the start, calibration sees other gradients
        assert_close(sparse, step_in_session(make(), batch, distill=teacher, **options)[0][1])
    kept = session.state_dict()["teacher"]
    oracle.assert_same(kept, {name: it.data for name, it in rounded.named_parameters()})


def test_padding_does_not_count_even_where_it_has_labels():
    batch = whole_batch() | {"labels": whole_batch()["input_ids"]}
    other = batch | {"input_ids": batch["input_ids"] * batch["attention_mask"]}
    sessions = [step_in_session(llama(), it, distill=llama(1))[2] for it in (batch, other)]
    assert sessions[0].stats["sp24/divergence"] == sessions[1].stats["sp24/divergence"]


class OwnMean(transformers.Trainer):
    """It divides by its own count, whatever the Trainer offers."""

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")[:, 1:]
        return F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels.flatten())


def first_gradients_in_huggingface(model, teacher, folder, micro_batches, kind=None):
    callback = Sparse24TrainerCallback(schedule=DENSE_AT_FIRST, distill=teacher)
    sizes = {"gradient_accumulation_steps": micro_batches}
    sizes["per_device_train_batch_size"] = 8 // micro_batches
    trainer = models.hf_trainer(model, [callback], folder, "cpu", Noting, max_steps=2, **sizes)
    trainer.train_dataset, optimizer = examples(not model.can_generate()), trainer.optimizer
    trainer.__class__ = kind or transformers.Trainer
    trainer.train()
    assert "compute_loss" not in vars(trainer)
    return optimizer.seen[0]


@pytest.mark.parametrize(("make", "micro_batches"), [(llama, 1), (llama, 4), (bert, 1)])
def test_the_huggingface_trainer_accumulates_the_whole_batchs_mixture(
    make, micro_batches, tmp_path
):
    expected = expected_gradients(make(), make(1), whole_batch(make is bert))
    assert_close(first_gradients_in_huggingface(make(), make(1), tmp_path, micro_batches), expected)


def test_the_teachers_term_is_normalised_as_a_subclass_normalises_its_loss(tmp_path):
    parts = [expected_gradients(llama(), llama(1), it) for it in DataLoader(examples(), 4)]
    ours = first_gradients_in_huggingface(llama(), llama(1), tmp_path, 2, OwnMean)
    assert_close(ours, list(map(torch.add, *parts)))


class Classifying(lightning.LightningModule):
    def __init__(self, network, loss=F.cross_entropy):
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return {"loss": self.loss(self(batch["x"]), batch["labels"]), "other": 1}

    def configure_optimizers(self):
        return Noting(self.parameters())


def points():
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 1, 2, -100, 1, 1, 0, 2])
    return DataLoader([{"x": a, "labels": b} for a, b in zip(x, labels, strict=True)], 4)


def fit(module, distill, **overrides):
    callback = Sparse24Callback(schedule=DENSE_AT_FIRST, distill=distill)
    trainer = models.lightning_trainer([callback], max_steps=2, **overrides)
    trainer.fit(module, points())
    return trainer


def test_lightning_needs_no_change_to_a_plain_classifiers_loss():
    model, teacher = classifier(), classifier(1).eval()
    for batch in points():
        (mixture(model(batch["x"]), teacher(batch["x"]), batch["labels"]) / 2).backward()
    trainer = fit(Classifying(classifier()), classifier(1), accumulate_grad_batches=2)
    assert_close(trainer.optimizers[0].seen[0], [it.grad for it in model.parameters()])
    assert "training_step" not in vars(trainer.strategy)


def test_a_loss_from_outside_the_model_passes_through_the_session():
    batch = whole_batch(classifies=True)
    expected, labels = expected_gradients(bert(), bert(1), batch), batch.pop("labels")

    def own(_, output):
        return F.cross_entropy(output.logits, labels)

    def distilled(session, output):
        return session.distilled(own(session, output))

    assert_close(step_in_session(bert(), batch, distilled, distill=bert(1))[0][0], expected)
    for loss_of, given in ((own, batch), (distilled, batch | {"labels": labels})):
        with pytest.raises(RuntimeError, match=r"session\.distilled"):
            step_in_session(bert(), given, loss_of, distill=True)


@pytest.mark.parametrize("make_run", runs.RUNS.values())
def test_a_run_resumes_exactly_with_its_teacher(make_run, device, tmp_path):
    def run(folder, **options):
        options = {"recipe": "prune", "distill": True} | options
        return make_run(runs.small_llama(), tmp_path / folder, 8, device, **options)

    whole, plain = run("whole").fit(), run("plain", distill=False).fit()
    assert not runs.logits(whole.model).allclose(runs.logits(plain.model))
    for step in (1, 4):  # before there is a teacher, and after
        resumed = run(str(step)).fit(whole.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))
    with pytest.raises(ValueError, match="holds no teacher"):
        run("lacking").fit(plain.checkpoint(4))
    with pytest.warns(Warning, match="without its teacher"):
        run("dropped", distill=False).fit(whole.checkpoint(4))


@pytest.mark.parametrize("how", ["blocks", "wrapped blocks", "whole", "checkpointed", "copied"])
def test_what_is_done_to_the_student_does_not_reach_the_teacher(how):
    torch.compiler.reset()
    model, batch = llama(), whole_batch()
    expected = step_in_session(llama(), batch, distill=True)[0]
    if how == "blocks":
        model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    elif how == "wrapped blocks":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="aot_eager")
    elif how == "whole":
        model = torch.compile(model, backend="aot_eager")
    elif how == "checkpointed":
        model.gradient_checkpointing_enable()

    def loss_of(_, output):
        if how == "copied":
            pickle.loads(pickle.dumps(model))(**batch)
        return output.loss

    assert_close(step_in_session(model, batch, loss_of, distill=True)[0], expected)


def test_without_labels_the_divergence_is_the_whole_loss():
    batch = {name: it for name, it in whole_batch().items() if name != "labels"}
    model, teacher, real = llama(), llama(1), batch["attention_mask"][:, 1:] == 1

    def expected():
        logs = [it(**batch).logits[:, :-1][real].log_softmax(1) for it in (model, teacher)]
        return F.kl_div(*logs, reduction="batchmean", log_target=True)

    def alone(session, _):
        return session.divergence()

    gradients = torch.autograd.grad(expected(), model.parameters())
    seen, loss, _ = step_in_session(model, batch, alone, distill=teacher)
    assert_close(seen[0], gradients)
    assert loss.item() == pytest.approx(expected().item(), rel=1e-5)  # pruned by now
    for given, distill, cause in (
        (batch, False, "was given `distill`"),
        (batch, True, "no teacher until"),
        (whole_batch(), teacher, "no labels"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            step_in_session(llama(), given, alone, distill=distill)


def test_outputs_that_are_no_logits_are_refused_before_the_first_update():
    module = Classifying(classifier(), lambda output, _: F.mse_loss(output, output + 1))
    with pytest.raises(ValueError, match=r"needs the logits .* Classifying gave none"):
        fit(module, True)
    assert not module.trainer.optimizers[0].seen
    batch = whole_batch(classifies=True) | {"labels": torch.rand(8)}
    with pytest.raises(ValueError, match=r"have the shape \(8, 1\)"):
        step_in_session(bert(num_labels=1), batch, distill=True)
    with pytest.raises(ValueError, match="are for multi_label"):
        step_in_session(bert(), batch | {"labels": torch.rand(8, 3)}, distill=True)


def test_other_mistakes_name_their_remedy():
    with pytest.raises(TypeError, match="True, False or a teacher"):
        Sparse24Callback(distill="gpt2")
    with pytest.raises(ValueError, match="same vocabulary"):
        step_in_session(llama(), whole_batch(), distill=llama(vocab_size=80))
    with pytest.raises(ValueError, match="of the teacher are selected"):
        step_in_session(model := llama(), whole_batch(), distill=model)
    step_in_session(model, whole_batch())
    with pytest.raises(ValueError, match="2:4 already"):
        step_in_session(model, whole_batch(), distill=True, schedule=None)
    (module := Classifying(classifier())).automatic_optimization = False
    with pytest.raises(RuntimeError, match="automatic optimization"):
        fit(module, True)
