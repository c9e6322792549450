"""Whole models and programs under `torch.compile`, beside eager. `nox -s torch` runs them."""

import copy
import os

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

close = torch.testing.assert_close
STRICT = {"backend": "uopc", "options": {"strict": True}}

SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = {**SMALL, "num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
IMAGES = {**SMALL, "image_size": 32, "patch_size": 8}
PAIRED = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
HEADS = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "use_cache": False}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
ARCHITECTURES = {
    "Bert": SMALL,
    "Roberta": SMALL,
    "DistilBert": {"vocab_size": 99, "dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48},
    "Albert": {**SMALL, "embedding_size": 16},
    "DebertaV2": {**SMALL, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "ModernBert": {**SMALL, "num_hidden_layers": 2, "pad_token_id": 0, "local_attention": 8},
    "MPNet": SMALL,
    "GPT2": {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 4, "use_cache": False},
    "GPTNeoX": DECODER,
    "OPT": {**DECODER, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "Bloom": {"vocab_size": 99, "hidden_size": 32, "n_layer": 1, "n_head": 4, "use_cache": False},
    "Llama": DECODER,
    "Mistral": {**DECODER, "sliding_window": 5},
    "Qwen3": {**DECODER, "head_dim": 8},
    "Gemma2": {**DECODER, "head_dim": 8, "sliding_window": 5},
    "Phi3": DECODER,
    "T5": {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, **HEADS},
    "Bart": {"vocab_size": 99, "d_model": 32, **PAIRED, **HEADS},
    "ViT": IMAGES,
    "Dinov2": IMAGES,
    "CLIPVision": IMAGES,
    "Swin": {"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
    "ResNet": {**STAGES, "embedding_size": 8},
    "RegNet": {**STAGES, "embedding_size": 8, "groups_width": 8},
    "ConvNextV2": {**STAGES, "num_stages": 2},
    "Wav2Vec2": {
        **SMALL,
        **dict(conv_dim=[16, 16], conv_stride=[5, 2], conv_kernel=[10, 3]),  # noqa: C408
        **dict(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2),  # noqa: C408
    },
}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def built(name, settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


def batch_for(model, rows=2, length=12):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(rows, 3, 32, 32)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(rows, 400)}
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    batch = {"input_ids": torch.randint(3, 99, (rows, length)), "attention_mask": mask}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(3, 99, (rows, length - 2))
    return batch


def require_same_step(model, compiled, batch):
    found, weights = [], None
    for forward in (compiled, model):
        result = forward(**batch)[0]
        weights = torch.randn(result.shape) if weights is None else weights
        gradients = torch.autograd.grad(result, model.parameters(), weights, materialize_grads=True)
        found.append((result, torch.cat([x.flatten() for x in gradients])))
    for got, wanted in zip(*found):
        close(got, wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_and_its_gradients_compile_whole(name):
    model = built(f"{name}Model", ARCHITECTURES[name])
    require_same_step(model, torch.compile(model, **STRICT), batch_for(model))


@pytest.mark.parametrize("name", ["Bert", "Llama", "T5"])
def test_batches_of_changing_size_and_length_share_plans(name, compiles):
    model = built(f"{name}Model", ARCHITECTURES[name])
    compiled = torch.compile(model, **STRICT)
    for shape in [(2, 12), (3, 17), (5, 30), (4, 21), (9, 13)]:
        require_same_step(model, compiled, batch_for(model, *shape))
    assert len(compiles) == 4  # Forward and backward, for the first size and for all others.


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens(cache, compiles):
    model = built("LlamaForCausalLM", {**DECODER, "use_cache": True, "initializer_range": 0.5})
    batch = {name: x.flip(1) for name, x in batch_for(model).items()}  # Padded on the left.
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache}
    wanted = model.generate(**batch, **settings)
    model.compile(**STRICT)
    assert torch.equal(model.generate(**batch, **settings), wanted)
    assert 0 < len(compiles) <= 3


def test_bf16_weights_are_as_accurate_as_eagers():
    model = built("LlamaModel", DECODER).bfloat16()
    batch = batch_for(model)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(**batch)[0]
        got, eager = torch.compile(model, **STRICT)(**batch)[0], model(**batch)[0]
    assert got.dtype is torch.bfloat16
    assert (got - exact).norm() < 1.2 * (eager - exact).norm()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizers_step_can_be_compiled(kind):
    theirs = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
    ours, x = copy.deepcopy(theirs), torch.randn(9, 5)
    for model in (theirs, ours):
        optimizer = kind(model.parameters(), lr=0.05)
        step = torch.compile(optimizer.step, **STRICT) if model is ours else optimizer.step
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            step()
    close(ours.state_dict(), theirs.state_dict())


def test_a_checkpoint_recomputes_with_the_same_dropout():
    def f(x):
        return checkpoint(lambda x: functional.dropout(x, 0.5) * x, x, use_reentrant=False)

    x = torch.ones(500, requires_grad=True)
    with pytest.warns(UserWarning, match="dropout"):
        y = torch.compile(f, backend="uopc")(x)
    close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_control_flow_on_tensors_compiles():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.exp(), (x,)) + 1

    compiled = torch.compile(f, fullgraph=True, **STRICT)
    for x in (torch.rand(7), -torch.rand(7)):
        close(compiled(x), f(x))


@torch.library.custom_op("uopc_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.numpy()[...] += x.numpy()


def test_a_custom_operator_runs_between_plans():
    def f(total, x):
        before = total * 2
        accumulate(total, x.exp())
        return before + total

    ours, theirs, x = torch.ones(5), torch.ones(5), torch.randn(5)
    with pytest.warns(UserWarning, match="uopc leaves to PyTorch.*accumulate"):
        close((torch.compile(f, backend="uopc")(ours, x), ours), (f(theirs, x), theirs))


def train_as_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(300, 1000), nn.GELU(), nn.Linear(1000, 300), nn.Linear(300, 2))
    ours, x = copy.deepcopy(theirs), torch.randn(2, 6, 300)
    # The small buckets make PyTorch divide the graph, so that it can exchange during the backward.
    parallel = torch.compile(nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=1), **STRICT)
    for forward, batch in ((theirs, x), (parallel, x[rank])):
        optimizer = torch.optim.SGD(forward.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            forward(batch).square().mean().backward()
            optimizer.step()
    close(ours.state_dict(), theirs.state_dict())
    torch.distributed.destroy_process_group()


def test_two_ranks_train_as_one_process_does_on_both_batches(tmp_path):
    torch.multiprocessing.spawn(train_as_a_rank, (tmp_path,), nprocs=2)


@pytest.mark.download
def test_a_published_model_is_fine_tuned_with_eagers_losses(tmp_path, compiles):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = ["dull", "fine", "awful", "lovely"]
    examples = [
        {**tokenizer(f"The film was {'very ' * (at % 23)}{words[at % 4]}."), "label": at % 2}
        for at in range(60)
    ]
    losses = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
        )
        if is_compiled:
            model.compile(**STRICT)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=examples, processing_class=tokenizer
        )
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert compiles
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)
    assert losses[1][-1] < losses[1][0] - 0.05
