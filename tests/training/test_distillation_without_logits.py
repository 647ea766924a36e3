"""`distill` beside fused losses and for models without logits, against plain torch."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_sp24 import Sparse24Session, Sparse24TrainerCallback
from lightning_sp24.training.distillation import fused
from tests import models
from tests.training.teachers import (
    BERT,
    DENSE_AT_FIRST,
    Classifying,
    Noting,
    assert_close,
    bert,
    classifier,
    examples,
    first_gradients_in_huggingface,
    fit,
    gradients,
    llama,
    mixture,
    points,
    step_in_session,
    whole_batch,
)


def decoder(kind, **options):
    def make(seed=0):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **BERT, num_key_value_heads=2, **options)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    return make


def adapted(seed=0):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(llama(seed), config)


def prompted(seed=0):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(llama(seed), config).requires_grad_()


DECODERS = {
    "plain": llama,
    "capped and tied": decoder("gemma2", head_dim=8, final_logit_softcapping=1.0),
    "scaled": decoder("granite", logits_scaling=3.0),
    "with a bias": decoder("phi"),
    "adapted": adapted,
    "prompted": prompted,
}


def expected_gradients(model, teacher):
    batch = whole_batch()
    labels = batch.pop("labels")[:, 1:]
    mixture(
        *(network(**batch).logits[:, -16:-1] for network in (model, teacher)), labels
    ).backward()
    return gradients(model.parameters())


def with_fused_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    return model


@pytest.mark.parametrize("kind", DECODERS)
def test_trls_trainer_accumulates_the_mixture_without_whole_logits(kind, tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(models.VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    monkeypatch.setattr(fused, "CHUNK_TOKENS", 20)
    make, sizes, linear = DECODERS[kind], [], F.linear
    expected, model = expected_gradients(make(), make(1)), make()

    def measured(input, weight, bias=None):
        sizes.append(input.shape[:-1].numel() * (len(weight) == models.VOCABULARY))
        return linear(input, weight, bias)

    monkeypatch.setattr(F, "linear", measured)
    args = trl.SFTConfig(
        str(tmp_path),
        max_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        **{"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"},
    )
    callback = Sparse24TrainerCallback(schedule=DENSE_AT_FIRST, distill=make(1))
    trl.SFTTrainer(
        model,
        args,
        transformers.default_data_collator,
        datasets.Dataset.from_list(examples()),
        processing_class=tokenizer,
        callbacks=[callback],
        optimizers=(optimizer := Noting(model.parameters()), None),
    ).train()
    assert_close(optimizer.seen[0], expected)
    assert max(sizes) == 20
    assert callback.stats["sp24/divergence"] > 0


@pytest.mark.parametrize("items", [None, 400])
@pytest.mark.parametrize("distill", ["copy", "wider"])
def test_the_loss_in_a_fused_output_is_mixed_as_the_models_own(items, distill):
    """Liger's output has only that score."""
    batch = whole_batch() | {"num_items_in_batch": items}
    options = {"distill": distill == "copy" or llama(1, hidden_size=48), "log_every_n_steps": 1}
    plain, own, reference = step_in_session(llama(), batch, **options)
    model, batch = with_fused_head(llama()), batch | {"fused_lm_head": True}
    seen, loss, session = step_in_session(model, batch, **options)
    assert_close((seen, loss), (plain, own))
    assert session.stats == pytest.approx(reference.stats, rel=1e-3)
    assert not any(part._forward_hooks for part in model.modules())


@pytest.mark.gpu
def test_ligers_loss():
    forward = pytest.importorskip("liger_kernel.transformers.model.llama").lce_forward
    expected, model = expected_gradients(llama(), llama(1)), llama().cuda()
    model.forward = forward.__get__(model)
    batch = {name: value.cuda() for name, value in whole_batch().items()}
    seen = step_in_session(model, batch, distill=llama(1))[0][0]
    assert_close([gradient.cpu() for gradient in seen], expected)


def test_what_cannot_be_known_beside_a_fused_loss_is_refused():
    batch = whole_batch() | {"fused_lm_head": True}
    with pytest.raises(ValueError, match="same vocabulary"):
        step_in_session(with_fused_head(llama()), batch, distill=llama(vocab_size=80))
    with pytest.raises(ValueError, match="has to be a causal language model"):
        step_in_session(with_fused_head(llama()), batch, distill=bert())

    def hide_logits(_, __, output):
        return type(output)(loss=output.loss)

    (model := llama()).register_forward_hook(hide_logits)
    with pytest.raises(ValueError, match="knows only Liger's"):
        step_in_session(model, whole_batch(), distill=llama())


# ---- By squared error ----


def relative_error(own, theirs):
    return (own - theirs.detach()).square().sum() / theirs.detach().square().sum()


def encoder(seed=0):
    return bert(seed, transformers.BertModel)


class Sentences(nn.Module):
    """Called as a SentenceTransformer is: it adds its results to its one argument."""

    def __init__(self, seed):
        super().__init__()
        self.encoder = encoder(seed)

    def forward(self, features):
        tokens = features["token_embeddings"] = self.encoder(**features)[0]
        features["sentence_embedding"] = F.normalize(tokens[:, 0])
        return features


def test_a_sentence_encoder_learns_its_teachers_embeddings(capsys):
    def embed(network):
        halves = ({"input_ids": ids} for ids in whole_batch()["input_ids"].split(4))
        return [network(half)["sentence_embedding"] for half in halves]

    def contrast(queries, answers):
        return F.cross_entropy(20 * queries @ answers.T, torch.arange(4))

    own, theirs = embed(model := Sentences(0)), embed(Sentences(1))
    error = relative_error(torch.cat(own), torch.cat(theirs))
    (contrast(*own) / 3 + 2 / 3 * error).backward()
    optimizer = Noting((student := Sentences(0)).parameters())
    with Sparse24Session(student, optimizer, schedule=DENSE_AT_FIRST, distill=Sentences(1)) as run:
        embed(student)  # an evaluation
        (loss := run.distilled(contrast(*embed(student)))).backward()
        optimizer.step()
    assert_close(optimizer.seen[0], gradients(model.parameters()))
    assert_close((loss, run.stats["sp24/divergence"]), (contrast(*own), error.item()))
    assert "by squared error" in capsys.readouterr().out


def test_without_labels_the_error_over_real_tokens_is_the_whole_loss():
    batch = {name: value for name, value in whole_batch().items() if name != "labels"}
    model, real = encoder(), batch["attention_mask"] == 1
    relative_error(*(network(**batch)[0][real] for network in (model, encoder(1)))).backward()
    seen = step_in_session(encoder(), batch, lambda run, _: run.divergence(), distill=encoder(1))[0]
    assert_close(seen[0], gradients(model.parameters()))


def test_a_diffusion_model_learns_its_teachers_noise():
    diffusers = pytest.importorskip("diffusers")

    def denoiser(seed):
        torch.manual_seed(seed)
        return diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=4).eval()

    noise, steps = torch.randn(2, 4, 4, 4), torch.tensor([1, 500])
    batch = {"hidden_states": noise, "timestep": steps, "class_labels": steps}
    own, theirs = (model := denoiser(0))(**batch).sample, denoiser(1)(**batch).sample
    (F.mse_loss(own, noise) / 3 + 2 / 3 * relative_error(own, theirs)).backward()

    def loss_of(session, output):
        return session.distilled(F.mse_loss(output.sample, noise))

    seen = step_in_session(denoiser(0), batch, loss_of, distill=denoiser(1), layers="all")[0]
    assert_close(seen[0], gradients(model.parameters()))


def test_lightning_accumulates_the_squared_error():
    model, teacher = classifier(), classifier(1).eval()
    for batch in points():
        own = model(batch["x"])
        (own.abs().mean() / 6 + relative_error(own, teacher(batch["x"])) / 3).backward()
    module = Classifying(classifier(), lambda output, _: output.abs().mean())
    trainer = fit(module, classifier(1), accumulate_grad_batches=2)
    assert_close(trainer.optimizers[0].seen[0], gradients(model.parameters()))


@pytest.mark.parametrize("divides_itself", [False, True])
def test_the_huggingface_trainer_accumulates_the_squared_error(divides_itself, tmp_path):
    class Pooling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            self.model_accepts_loss_kwargs = False
            self.compute_loss_func = F.l1_loss if divides_itself else None
            return model(inputs["input_ids"])[0][:, 0, 0].mean() / (1 + divides_itself)

    model, teacher = encoder(), encoder(1)
    student = copy.deepcopy(model)
    for batch in DataLoader(examples(), 4):
        own, theirs = (network(batch["input_ids"])[0] for network in (model, teacher))
        (own[:, 0, 0].mean() / 6 + relative_error(own, theirs) / 3).backward()
    seen = first_gradients_in_huggingface(student, teacher, tmp_path, 2, Pooling)
    assert_close(seen, gradients(model.parameters()))


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.mlp, self.function = models.mlp(), function

    def forward(self, x):
        return self.function(self.mlp(x))


@pytest.mark.parametrize(
    ("own", "theirs", "cause"),
    [
        (torch.mean, torch.mean, "Wrapped gave none"),
        (torch.sin, torch.t, "with the same outputs"),
        (torch.sin, lambda output: output + torch.randn_like(output), "Draw its noise outside"),
    ],
)
def test_outputs_that_cannot_be_compared_are_refused(own, theirs, cause):
    def loss_of(session, output):
        return session.distilled(output.sum())

    with pytest.raises(ValueError, match=cause):
        step_in_session(Wrapped(own), {"x": torch.randn(4, 16)}, loss_of, distill=Wrapped(theirs))
