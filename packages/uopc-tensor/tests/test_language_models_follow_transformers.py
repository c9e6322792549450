"""Language models against transformers. `nox -s models` installs it, and allows downloads."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from uopc.models import LanguageModel

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers: see nox -s models"
)
PAGE = Path(__file__).resolve().parents[3] / "docs" / "language-models.md"
PUBLISHED = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
STORY = "The history of the steam engine begins in Alexandria, where Hero described the aeolipile. "


def theirs(model):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")


def assert_same_logits(model, reference, tokens):
    import torch

    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    error = np.abs(model.logits(tokens).numpy() - expected).max()
    assert error < 5e-5 * np.abs(expected).max()


@pytest.mark.parametrize(
    "base, settings",
    [
        ("GPT2", {"activation_function": "gelu", "n_inner": 20, "layer_norm_epsilon": 0.1}),
        ("GPT2", {"activation_function": "relu", "tie_word_embeddings": False}),
        ("GPT2", {"num_attention_heads": 2, "num_hidden_layers": 1}),
        ("ODD_LLAMA", {}),
        ("ODD_LLAMA", {"original_max_position_embeddings": 8, "sliding_window": 4}),
        ("LLAMA", {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": 1}),
        ("LLAMA", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    ],
)
def test_options_mean_what_they_do_there(tmp_path, base, settings):
    import tiny_models

    prefix = "transformer." if base == "GPT2" else "model."
    tiny_models.write(tmp_path / "model", getattr(tiny_models, base) | settings, prefix=prefix)
    tokens = np.random.default_rng(0).integers(0, 256, 100).tolist()
    assert_same_logits(LanguageModel(tmp_path / "model"), theirs(tmp_path / "model"), tokens)


@pytest.mark.download
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_the_same_logits_and_greedy_tokens(name):
    import torch
    import transformers

    model, reference = LanguageModel(name), theirs(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in ("Once upon a time", STORY * 4 + "In 1712,"):
        prompt = model.encode(text)
        assert prompt == tokenizer.encode(text)
        whole = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
        tokens = list(model.generate(prompt, 32, temperature=0))
        assert len(tokens) == 32 and prompt + tokens == whole[0].tolist()
        assert "".join(model.decode(tokens, after=prompt)) == tokenizer.decode(tokens)
    assert_same_logits(model, reference, prompt + tokens)


@pytest.mark.download
def test_the_examples_of_the_manual_hold():
    examples = re.findall(r"```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), PAGE.name, "exec"), {})
