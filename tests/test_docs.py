"""Runs the manual: its Python, its commands and its links, for README.md and every page in docs/.

A page's snippets run in order in an empty folder, with no network. A name that they use without
defining it comes from `Assumed`, and a model or data file that they name is a tiny stand-in.
"""

import argparse
import ast
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import lightning
import peft
import pytest
import torch
import transformers
from markdown_it import MarkdownIt

import lightning_sp24
from tests import models
from tests.examples import samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHELLS = ("sh", "bash", "shell", "console")
MODULES = {
    "lightning": lightning,
    "lightning_sp24": lightning_sp24,
    "peft": peft,
    "torch": torch,
    "transformers": transformers,
}

# The commands that are run, with the options that make them brief. The others are only parsed.
BRIEFLY = "--steps=2 --batch-size=8 --sequence-length=32"
RUNNABLE = {
    r"-m lightning_sp24 (info|inspect)": "",
    r"examples/pretrain\.py": f"{BRIEFLY} --width=64 --layers=1 --vocabulary=300",
    r"examples/(classify|finetune_\w+|lora)\.py": BRIEFLY,
}


class Assumed:
    """What a reader has already. Add a property here when a snippet needs another name.

    `MODULES`, and the public names of this package and of transformers, need no import either.
    """

    def __init__(self, snippet):
        self._uses_lightning = "trainer.fit(" in snippet

    @cached_property
    def model(self):
        return make_24(models.llama())

    @cached_property
    def teacher(self):
        return models.llama()

    @cached_property
    def peft_model(self):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(self.model, config)

    @cached_property
    def input_ids(self):
        return torch.randint(models.VOCABULARY, (2, 8))

    @cached_property
    def args(self):
        return transformers.TrainingArguments("out", max_steps=2, use_cpu=True)

    @cached_property
    def dataset(self):
        return models.token_examples()

    @cached_property
    def MyModule(self):
        class MyModule(models.LanguageModule):
            def __init__(self):
                super().__init__(models.llama())

            def train_dataloader(self):
                return models.loader()

        return MyModule

    @cached_property
    def module(self):
        return self.MyModule()

    @cached_property
    def trainer(self):
        """A new one, with the checkpoint of an earlier run: `last.ckpt` or `out/checkpoint-500`."""
        if self._uses_lightning:
            earlier = models.lightning_trainer([lightning_sp24.Sparse24Callback()], max_steps=2)
            earlier.fit(self.MyModule())
            earlier.save_checkpoint("last.ckpt")
            return models.lightning_trainer([lightning_sp24.Sparse24Callback()], max_steps=4)

        def make(**options):
            callbacks = [lightning_sp24.Sparse24TrainerCallback()]
            return models.hf_trainer(models.llama(), callbacks, "out", **options)

        make(max_steps=2, save_strategy="steps").train()
        shutil.copytree("out/checkpoint-2", "out/checkpoint-500", dirs_exist_ok=True)
        return make(max_steps=4)

    @cached_property
    def callback(self):
        """After a run."""
        callback = lightning_sp24.Sparse24Callback(log_every_n_steps=1)
        models.lightning_trainer([callback]).fit(self.module)
        return callback


def make_24(model):
    lightning_sp24.convert(model)
    lightning_sp24.restore(model)
    return model


def stand_in_model(name):
    """A local folder takes precedence over the hub's model of the same name."""
    if not Path(name).exists():
        samples.write_language_model(inside_folder(name))
        make_24(transformers.AutoModelForCausalLM.from_pretrained(name)).save_pretrained(name)


def stand_in_data(name, options):
    file = inside_folder(name)
    if file.suffix != ".csv":
        samples.write_text(file)
        return
    _, *rows = samples.write_labelled(file).read_text().splitlines()
    header = f"{options.get('--column', 'text')},{options.get('--label-column', 'label')}"
    file.write_text("\n".join([header, *5 * rows]))


def inside_folder(name):
    assert Path(name).resolve().is_relative_to(Path.cwd()), f"{name} should be a relative path"
    return Path(name)


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield from (token, *(token.children or ()))


def fences(page, *languages):
    return [it for it in tokens(page) if it.type == "fence" and it.info.strip() in languages]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def run_python(page):
    defined = {}
    for fence in fences(page, "python", "py"):
        source = "\n" * (fence.map[0] + 1) + fence.content  # tracebacks give the page's lines
        if not torch.cuda.is_available():
            source = re.sub(r'(?<=")cuda(?=")|(?<=\.)cuda(?=\(\))', "cpu", source)
        assumed = assume(source, defined)
        for name in re.findall(r'from_pretrained\(\s*"([^"]+)"', source):
            if f'save_pretrained("{name}")' not in source:
                stand_in_model(name)
        scope = defined | assumed
        exec(compile(source, page, "exec"), scope)
        defined = {name: it for name, it in scope.items() if assumed.get(name) is not it}


def assume(source, defined):
    assumed, found = Assumed(source), {}
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    for name in sorted({node.id for node in nodes if isinstance(node.ctx, ast.Load)} - {*defined}):
        if name in MODULES:
            found[name] = MODULES[name]
        elif hasattr(Assumed, name):
            found[name] = getattr(assumed, name)
        elif name in lightning_sp24.__all__ + lightning_sp24.callbacks.__all__:
            found[name] = getattr(lightning_sp24, name)
        elif name in transformers.__all__ and name[0].isupper():
            found[name] = getattr(transformers, name)
    return found


@each(page for page in PAGES if fences(page, "python", "py"))
def test_python_runs(page):
    run_python(page)


def split(command):
    words = shlex.split(command, comments=True)
    while words and re.match(r"\w+=", words[0]):  # variables of the environment
        del words[0]
    return words


def commands(page):
    for fence in fences(page, *SHELLS):
        for line in fence.content.replace("\\\n", " ").splitlines():
            is_output = fence.info == "console" and not line.startswith("$ ")
            if not is_output and (words := split(line.removeprefix("$ "))):
                yield words


def inline_commands(page):
    for token in tokens(page):
        if token.type == "code_inline" and re.match(r"(make|pip|python|pytest) ", token.content):
            yield ["1" if word == "N" else word for word in split(token.content)]


def execute(arguments):
    """`python *arguments`, in this process."""
    is_module = arguments[0] == "-m"
    with mock.patch.object(sys, "argv", arguments[is_module:]), mock.patch.dict(os.environ):
        if is_module:
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


def run(arguments):
    options = dict(pairwise(arguments))
    for option, value in options.items():
        if option in ("--model", "inspect"):
            stand_in_model(value)
        elif option in ("--data", "--validation"):
            stand_in_data(value, options)
    try:
        execute(arguments)
    except SystemExit as end:
        if end.code:
            raise


class Parsed(BaseException):
    pass


def parse(arguments):
    """Starts a script of this project, and stops it when its own parser has accepted the line."""
    is_module = arguments[0] == "-m"
    if is_module:
        assert importlib.util.find_spec(arguments[1]), f"no module {arguments[1]}"
    else:
        assert (ROOT / arguments[0]).is_file(), f"no script {arguments[0]}"
    is_ours = not is_module or (ROOT / arguments[1].partition(".")[0]).is_dir()
    if not (is_ours and arguments[1 + is_module :]):
        return
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        raise Parsed(parse_args(*args, **kwargs))

    with mock.patch("argparse.ArgumentParser.parse_args", parse_and_stop), pytest.raises(Parsed):
        execute(arguments)


def check(words):
    match words:
        case ["python" | "python3", *arguments]:
            parse(arguments)
        case ["torchrun", *arguments]:
            parse(arguments[[word.endswith(".py") for word in arguments].index(True) :])
        case ["make", *arguments]:
            if not shutil.which("make"):
                pytest.skip("needs make")
            dry_run = ["make", "--dry-run", "VENV=", "PYTHON=python", *arguments]
            environment = {"PATH": os.environ["PATH"]}  # without the flags of an outer make
            printed = subprocess.check_output(dry_run, cwd=ROOT, env=environment, text=True)
            for line in re.findall(r"^python .*", printed, re.MULTILINE):
                check(split(line))
        case ["pip", "install", *arguments]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            for extras in re.findall(r"\.\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()
        case ["pytest", *arguments]:
            paths = [word.partition("::")[0] for word in arguments if word.startswith("tests")]
            assert all((ROOT / path).exists() for path in paths)
        case [program, *_]:
            assert shutil.which(program) or (ROOT / program).is_file(), f"no program {program}"


@each(page for page in PAGES if [*commands(page)])
def test_commands_run_or_parse(page):
    for words in commands(page):
        print("$", shlex.join(words))
        check(words)
        for pattern, brevity in RUNNABLE.items():
            if re.match(f"python {pattern}", " ".join(words)):
                run([*words[1:], *brevity.split()])


@each(page for page in PAGES if [*inline_commands(page)])
def test_commands_in_the_text_parse(page, capsys):
    for words in inline_commands(page):
        try:
            check(words)
        except SystemExit:  # a sentence may name a command without its arguments
            message = capsys.readouterr().err
            assert "arguments are required" in message, f"{shlex.join(words)}\n{message}"


def anchors(page):
    """As GitHub derives them from the headings."""
    found = set()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = first = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            repeats = 0
            while anchor in found:
                repeats += 1
                anchor = f"{first}-{repeats}"
            found.add(anchor)
    return found


def local_links(page):
    for token in tokens(page):
        if address := token.attrGet("href") or token.attrGet("src"):
            link = urlsplit(unquote(address))
            if not link.scheme:
                yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in local_links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]


@each(PAGES)
def test_links_resolve(page):
    assert broken_links(page) == []


@each(PAGES)
def test_no_block_escapes_these_tests(page):
    known = {"python", "py", *SHELLS, "text", "yaml", "json", "toml"}
    assert {token.info.strip() for token in tokens(page) if token.type == "fence"} <= known


def test_these_checks_find_mistakes(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`: c\n[ok](#a-b-c) [x](page.md#d) ![y](absent.png)\n"
        "```python\nconvert(model, patern='rowwise')\n```\n"
    )
    assert broken_links(page) == ["page.md#d", "absent.png#"]
    with pytest.raises(TypeError, match="patern"):
        run_python(page)
    with pytest.raises(SystemExit):
        check(split("python examples/lora.py --model a --data b --ranks 4"))
    with pytest.raises(AssertionError):
        check(split('pip install ".[absent]"'))
    with pytest.raises(SystemExit):
        check(split('make benchmark ARGS="--only nothing"'))
    with pytest.raises(subprocess.CalledProcessError):
        check(split("make absent"))
