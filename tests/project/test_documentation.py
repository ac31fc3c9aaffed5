"""The examples in the docstrings, the README, the docs and examples/ run."""

import ast
import doctest
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_nvops as nv

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = {"nv": nv, "torch": torch, "F": F}


def docstrings():
    """Read from the files: public names claim the package as their module, which hides them from doctest's finder."""
    for path in sorted((ROOT / "torch_nvops").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            text = isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module) and ast.get_docstring(node)
            if text and ">>>" in text:
                yield pytest.param(text, id=f"{path.stem}.{getattr(node, 'name', '')}")


def runnable(code):
    if "nv.onnx.export(" in code:
        pytest.importorskip("onnxscript")
    return code


@pytest.mark.slow
@pytest.mark.parametrize("docstring", list(docstrings()))
def test_docstring(docstring):
    examples = doctest.DocTestParser().get_doctest(runnable(docstring), dict(NAMES), "docstring", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(examples).failed == 0


def save_a_tiny_model_as(name):
    """A folder of that name is found before the hub's model, so nothing is downloaded."""
    transformers, tokenizers, _ = map(pytest.importorskip, ["transformers", "tokenizers", "accelerate"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(name)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"unknown": 0, "texts": 1}, "unknown"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    script.write_text(runnable("\n".join(blocks)))
    if page.name != "README.md":
        runpy.run_path(str(script), NAMES)
        return
    save_a_tiny_model_as(re.search(r'name = "(.*)"', blocks[0])[1])
    fused = runpy.run_path(str(script))["report"].fused
    assert fused["model.layers.0.mlp"] == ["silu(x) * y"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_on_a_page(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_quickstart_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    assert float(re.search(r"Accuracy on new points: (.*)%", capsys.readouterr().out)[1]) > 95
