"""Tiny versions of real architectures. Each builder gives a model and a function that computes a loss."""

import peft
import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}


def _on_tokens(model):
    def loss():
        ids = torch.randint(5, 50, (4, 8))
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss

    return model, loss


def _on_images(model):
    return model, lambda: model(pixel_values=torch.randn(4, 3, 32, 32), labels=torch.randint(2, (4,))).loss


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=4, n_head=2)
    return _on_tokens(transformers.GPT2LMHeadModel(config))


def bert():
    return _on_tokens(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **SIZES)))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return _on_tokens(transformers.T5ForConditionalGeneration(config))


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return _on_images(transformers.ViTForImageClassification(config))


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32], depths=[3, 3, 3], layer_type="basic"
    )
    return _on_images(transformers.ResNetForImageClassification(config))


def lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return _on_tokens(peft.get_peft_model(gpt2()[0], config))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = (
            nn.Embedding(50, 8),
            nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True),
        )
        self.head = nn.Linear(16, 5)

    def forward(self, ids):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(ids), [8, 6, 5, 3], batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def lstm():
    model = Tagger()
    return model, lambda: model(torch.randint(50, (4, 8))).square().mean()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
            )

        self.down, self.pool = nn.ModuleList([block(1, 4), block(4, 8)]), nn.MaxPool2d(2)
        self.middle = block(8, 16)
        self.widen = nn.ModuleList([nn.ConvTranspose2d(16, 8, 2, 2), nn.ConvTranspose2d(8, 4, 2, 2)])
        self.up, self.head = nn.ModuleList([block(16, 8), block(8, 4)]), nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


def unet():
    model = UNet()
    return model, lambda: model(torch.randn(4, 1, 16, 16)).square().mean()


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 8), nn.ReLU())
        self.mean, self.spread = nn.Linear(8, 2), nn.Linear(8, 2)
        self.decoder = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 16))

    def forward(self, x):
        hidden = self.encoder(x)
        code = torch.distributions.Normal(self.mean(hidden), self.spread(hidden).exp())
        return self.decoder(code.rsample()), code


def vae():
    model = VAE()

    def loss():
        output, code = model(x := torch.randn(4, 16))
        return (output - x).square().mean() + torch.distributions.kl_divergence(code, type(code)(0, 1)).mean()

    return model, loss


BUILDERS = {each.__name__: each for each in (gpt2, bert, t5, vit, resnet, lora, lstm, unet, vae)}
