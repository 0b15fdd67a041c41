"""Real architectures, built from small configs."""

import inspect

import pytest
import torch

from gradpatch.coverage.explain import explain

SMALL = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}
TOKENS = torch.arange(3, 19).view(2, 8)


def rows(model, loss):
    """The name and the cause in each row of the explanation."""
    with explain(model) as found:
        loss().backward()
    return {
        line.split()[0].removeprefix("model."): line.split()[3] for line in str(found).split("\n\n")[1].splitlines()[1:]
    }


def test_bert_pooler_is_one_line():
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=32, **SMALL))
    assert rows(bert, lambda: bert(TOKENS).last_hidden_state.sum()) == {"pooler.dense.*": "not-in-loss"}


def test_llava_idle_vision_layers_are_a_few_lines():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SMALL),
        text_config=transformers.LlamaConfig(vocab_size=32, **SMALL),
        image_token_index=31,
        image_seq_length=0,  # transformers 4.47 fails on a batch with fewer image tokens than this.
        vision_feature_layer=-3,
    )
    llava = transformers.LlavaForConditionalGeneration(config)
    with_image = torch.cat([torch.full((2, 4), 31), TOKENS], 1)
    idle = rows(llava, lambda: llava(input_ids=with_image, pixel_values=torch.ones(2, 3, 8, 8)).logits.sum())
    assert {name.replace("vision_model.", ""): cause for name, cause in idle.items()} == {
        "vision_tower.encoder.layers.2-3.*": "not-in-loss",
        "vision_tower.post_layernorm.*": "not-in-loss",
    }
    text_only = rows(llava, lambda: llava(input_ids=TOKENS).logits.sum())
    assert list(text_only.values()) == ["not-called", "not-called"]


def test_a_loss_built_on_generate_is_one_row_at_the_users_line():
    transformers = pytest.importorskip("transformers")
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SMALL))
    scale = torch.ones((), requires_grad=True)
    with explain(llama) as found:
        line = inspect.currentframe().f_lineno + 1
        made = llama.generate(TOKENS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        (scale * made.logits[0].sum()).backward()
    entries = found.to_dict()["parameters"].values()
    assert {(entry["cause"], entry["user_file"], entry["user_line"]) for entry in entries} == {
        ("no-grad", __file__, line)
    }
    table = str(found).split("\n\n")[1].splitlines()[1:]
    assert [row.split()[0] for row in table] == ["model.*", "lm_head.weight"]
    assert all(f"test_explain_transformers.py:{line}" in row for row in table)
