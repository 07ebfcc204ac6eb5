"""--nan with the models, `generate` and the Trainer of Hugging Face's transformers."""

import math

import pytest
import torch
import transformers
from transformers import BertForSequenceClassification, GPT2LMHeadModel, Trainer

import gpumagic as gm

IDS = torch.randint(1, 50, (8, 6), generator=torch.Generator().manual_seed(0))
PADDED = torch.ones_like(IDS)
PADDED[::2, :3] = 0


def gpt(attention="sdpa"):
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, attn_implementation=attention
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config)


def generate(model, **options):
    return model.eval().generate(
        IDS, attention_mask=PADDED, max_new_tokens=3, pad_token_id=0, **options
    )


def train(model, rows, folder):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, report_to=[], save_strategy="no", use_cpu=True
    )
    return Trainer(model, arguments, train_dataset=rows).train().training_loss


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 2}])
def test_generating_from_padded_prompts_gives_the_same_tokens(attention, options):
    plain = generate(gpt(attention), **options)
    with gm.device("cpu", nan=True):
        assert torch.equal(generate(gpt(attention), **options), plain)


def test_a_nan_in_a_weight_is_named_before_the_sampling():
    model = gpt()
    model.transformer.h[1].mlp.c_fc.weight.data[2, 3] = math.nan
    named = r"already in GPT2LMHeadModel\.transformer\.h\.1\.mlp\.c_fc\.weight"
    with pytest.raises(gm.NanError, match=named), gm.device("cpu", nan=True):
        generate(model, do_sample=True)


def test_a_trainer_gets_the_same_loss_on_padded_batches(tmp_path):
    def loss():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
        rows = [
            {"input_ids": IDS[n], "attention_mask": PADDED[n].flip(0), "labels": n % 2}
            for n in range(len(IDS))
        ]
        return train(model, rows, tmp_path)

    plain = loss()
    with gm.device("cpu", nan=True):
        assert loss() == plain


def test_a_trainer_stops_at_a_batch_with_no_labels(tmp_path):
    rows = [{"input_ids": each, "labels": torch.full_like(each, -100)} for each in IDS]
    with pytest.raises(gm.NanError) as raised, gm.device("cpu", nan=True):
        train(gpt(), rows, tmp_path)
    text = str(raised.value)
    assert "every label" in text and len(text.splitlines()) <= 25, text
    assert "test_nan_transformers.py" in text
