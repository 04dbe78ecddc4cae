"""The Hugging Face Trainer, teaching a language model the Zen of Python.

With no argument it trains a tiny GPT-2 on bytes, and downloads nothing. Or name a model to fine-tune:

    python examples/huggingface_text.py distilbert/distilgpt2
"""

import codecs
import sys
import this

import transformers

from dashtrain.integrations.huggingface import DashtrainCallback

text = codecs.decode(this.s, "rot13")
if name := next(iter(sys.argv[1:]), None):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    steps, rate = 100, 5e-5
else:
    config = transformers.GPT2Config(vocab_size=128, n_positions=32, n_embd=64, n_layer=2, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    steps, rate = 300, 3e-3
windows = [tokens[start : start + 32] for start in range(len(tokens) - 32)]

transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "output", max_steps=steps, learning_rate=rate, report_to="none", save_strategy="no"
    ),
    train_dataset=[{"input_ids": window, "labels": window} for window in windows],
    callbacks=[DashtrainCallback(name=name or "tiny-gpt2")],
).train()
