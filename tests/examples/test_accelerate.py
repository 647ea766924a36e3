import pytest
import transformers
from accelerate.state import AcceleratorState

import finetune_accelerate
from tests import oracle
from tests.examples import samples
from tests.examples.test_scripts import SHORT, held_out_scores, saved_patterns


def test_it_learns_ends_24_and_resumes(tmp_path, capsys):
    model, text = (
        samples.write_language_model(tmp_path / "m"),
        samples.write_text(tmp_path / "t.txt"),
    )
    output = tmp_path / "output"

    def run(*more):
        AcceleratorState._reset_state(reset_partial_state=True)
        inputs = f"--model={model}", f"--data={text}", f"--output={output}"
        finetune_accelerate.main([*inputs, *SHORT, "--recipe=sparse", "--save-every=6", *more])
        return transformers.AutoModelForCausalLM.from_pretrained(output).state_dict()

    with pytest.raises(SystemExit):
        run("--resume")
    unbroken = {name: it.clone() for name, it in run().items()}
    before, after = held_out_scores(capsys.readouterr().out)
    assert after < before - 0.1
    assert saved_patterns(output) == {True}
    resumed = run("--resume")
    if not finetune_accelerate.has_bf16_gpu():
        oracle.assert_same(resumed, unbroken)
