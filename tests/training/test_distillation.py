"""`distill`, against its objective written out in plain torch."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session
from lightning_sp24.training.distillation import losses
from tests import oracle
from tests.callbacks import runs
from tests.training.teachers import (
    DENSE_AT_FIRST,
    Classifying,
    Noting,
    assert_close,
    bart,
    bert,
    classifier,
    examples,
    expected_gradients,
    first_gradients_in_huggingface,
    fit,
    git,
    gradients,
    llama,
    masked_lm,
    mixtral,
    mixture,
    points,
    seq2seq,
    step_in_session,
    summed_divergence,
    t5,
    whole_batch,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_divergence_in_chunks_equals_torchs(dtype, backend, device, monkeypatch):
    monkeypatch.setattr("lightning_sp24.backends.reference._CHUNK_ENTRIES", 100)
    student, teacher = (3 * torch.randn(3, 7, 33, device=device).to(dtype) for _ in range(2))
    counted = torch.rand(3, 7, device=device) < 0.7
    student[~counted], teacher[..., 5] = torch.nan, -torch.inf
    exact = student.double().requires_grad_()
    target = F.softmax(teacher[counted].double(), -1)
    expected = F.kl_div(F.log_softmax(exact[counted], -1), target, reduction="sum")
    ours = losses.divergence(student.requires_grad_(), teacher, counted, backend)
    (ours / 3 + expected / 3).backward()
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(student.grad, exact.grad.to(dtype))


@pytest.mark.parametrize("make", [llama, bert, t5, bart, seq2seq, masked_lm, git])
def test_a_session_trains_on_the_mixture_and_reports_the_users_loss(make):
    model, teacher, batch = make(), make(1).train(), whole_batch(make is bert)
    if make is git:
        batch["pixel_values"] = torch.randn(8, 3, 8, 8)
    expected, before = expected_gradients(model, teacher, batch), runs.weights(teacher)
    seen, loss, session = step_in_session(model, batch, distill=teacher)
    assert_close(seen[0], expected)
    assert loss.item() == pytest.approx(model(**batch).loss.item())
    assert session.stats["sp24/divergence"] > 0
    oracle.assert_same(runs.weights(teacher), before)
    assert teacher.training
    assert all(it.grad is None for it in teacher.parameters())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


@pytest.mark.parametrize("make", [llama, bert])
def test_logits_may_be_cast_after_the_loss_as_accelerate_does(make):
    model, teacher, batch = make().bfloat16(), make(1).bfloat16(), whole_batch(make is bert)
    plain = step_in_session(copy.deepcopy(model), batch, distill=teacher)[0][0]
    model.forward = convert_outputs_to_fp32(model.forward)
    assert model(**batch).logits.dtype == torch.float32
    cast = step_in_session(model, batch, distill=teacher)[0][0]
    torch.testing.assert_close(cast, plain, rtol=0.02, atol=0.01)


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


@pytest.mark.parametrize(("make", "smoothing"), [(llama, 0.1), (mixtral, 0.0)])
def test_other_terms_of_the_loss_leave_the_teachers_as_it_is(make, smoothing, tmp_path):
    def confident(seed):
        model = make(seed)
        model.lm_head.weight.data *= 6
        model.router_aux_loss_coef = 10
        return model

    own, mixed = (
        first_gradients_in_huggingface(
            confident(0), teacher, tmp_path, 4, label_smoothing_factor=smoothing
        )
        for teacher in (False, confident(1))
    )
    model, batch = confident(0), whole_batch()
    counted = batch["labels"][:, 1:] != -100
    logits = (network(**batch).logits[:, :-1] for network in (model, confident(1)))
    (summed_divergence(*logits, counted) / counted.sum()).backward()
    terms = zip(own, gradients(model.parameters()), strict=True)
    assert_close(mixed, [users / 3 + 2 / 3 * teachers for users, teachers in terms])


def test_padding_does_not_count_behind_virtual_tokens():
    def prompted(seed):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(llama(seed), config).requires_grad_()

    expected, model = expected_gradients(prompted(0), prompted(1), whole_batch()), prompted(0)
    assert_close(step_in_session(model, whole_batch(), distill=prompted(1))[0][0], expected)
    unlabelled = whole_batch() | {"labels": None}
    with pytest.raises(ValueError, match="which tokens are padding"):
        step_in_session(prompted(0), unlabelled, lambda run, _: run.divergence(), distill=llama())


@pytest.mark.parametrize("loss", ["model's", "own", "divergence"])
def test_evaluations_reach_neither_the_term_nor_its_statistic(loss):
    batch, held_out = whole_batch(), whole_batch()["input_ids"].flip(1)
    labels = batch["labels"] if loss == "model's" else batch.pop("labels")

    def train(evaluates):
        def evaluate():
            if evaluates:
                model.eval()(held_out)
                model(held_out, labels=held_out)
                model.generate(held_out, max_new_tokens=1)
                model.train()

        optimizer = Noting((model := llama()).parameters())
        with Sparse24Session(model, optimizer, schedule=[Phase(0)], distill=llama(1)) as session:
            evaluate()
            output = model(**batch)
            if loss == "own":
                evaluate()
                output.loss = session.distilled(F.cross_entropy(output.logits.mT, labels))
            (session.divergence() if loss == "divergence" else output.loss).backward()
            optimizer.step()
            evaluate()
        return optimizer.seen, session.stats["sp24/divergence"]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_the_teacher_gets_its_own_copy_of_the_cache():
    model, batch = llama(), whole_batch()
    with Sparse24Session(
        model, Noting(model.parameters()), schedule=DENSE_AT_FIRST, distill=llama()
    ) as session:
        cache = model.eval()(batch["input_ids"][:, :6]).past_key_values
        ids, mask = batch["input_ids"][:, 6:], batch["attention_mask"]
        model.train()(ids, attention_mask=mask, past_key_values=cache)
        assert session.divergence().item() == pytest.approx(0, abs=1e-5)
        assert cache.get_seq_length() == 16
        model(ids), model(ids)
        with pytest.raises(RuntimeError, match="exactly one call"):
            session.divergence()


def test_models_that_write_into_their_input_each_get_it_as_it_was():
    def writing(seed):
        return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), classifier(seed))

    model, batch = writing(0), next(iter(points()))
    logits = [network(batch["x"].clone()) for network in (model, writing(1).eval())]
    mixture(*logits, batch["labels"]).backward()
    trainer = fit(Classifying(writing(0)), writing(1))
    assert_close(trainer.optimizers[0].seen[0], gradients(model.parameters()))


def test_backward_frees_the_teachers_logits_unless_it_keeps_the_graph():
    model, teacher, made = llama(), llama(1), []
    teacher.lm_head.register_forward_hook(lambda *call: made.append(weakref.ref(call[-1])))
    expected = expected_gradients(model, llama(1), whole_batch())
    with Sparse24Session(model, Noting(model.parameters()), schedule=[Phase(1)], distill=teacher):
        (loss := model(**whole_batch()).loss).backward(retain_graph=True)
        loss.backward()
        assert made[0]() is None
    assert_close(gradients(model.parameters()), [2 * gradient for gradient in expected])


def test_a_compiled_models_own_loss_is_read_or_refused():
    def step(make):
        torch.compiler.reset()
        model = torch.compile(make(), backend="aot_eager")
        optimizer = Noting(model.parameters())
        with Sparse24Session(model, optimizer, schedule=DENSE_AT_FIRST, distill=make(1)):
            (model(**whole_batch()).loss / 2).backward()
        return [2 * gradient for gradient in gradients(model.parameters())]

    assert_close(step(masked_lm), expected_gradients(masked_lm(), masked_lm(1), whole_batch()))
    with pytest.raises(ValueError, match="compile the blocks"):
        step(bart)


def test_a_copy_is_refused_where_it_would_be_another_model():
    def step(change):
        change((model := llama()).model.norm)
        step_in_session(model, whole_batch(), distill=True)
        return list(model.model.norm._forward_hooks.values())

    def observe(_, __, output):
        return output

    assert step(lambda norm: norm.register_forward_hook(observe)) == [observe]
    for change, cause in (
        (
            lambda norm: norm.register_forward_hook(lambda *call: 2 * call[-1]),
            "a hook that changes",
        ),
        (lambda norm: setattr(norm, "forward", lambda hidden: hidden), "a wrapped `forward`"),
        (nn.utils.spectral_norm, "a hook that computes"),
    ):
        with pytest.raises(ValueError, match=f"model.norm, which has {cause}"):
            step(change)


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


def test_logits_that_are_no_distribution_are_refused():
    with pytest.raises(ValueError, match="cross-entropy over the logits of Llama"):
        step_in_session(
            llama(),
            whole_batch() | {"labels": None},
            lambda session, output: session.distilled(output.logits.square().mean()),
            distill=True,
        )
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
