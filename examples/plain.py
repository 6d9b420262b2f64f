"""All of GPT-2 in one file: the model, its loss, the training loop, and sampling.

    python examples/plain.py [FILE]

learns FILE, or else some of Python's own source, byte by byte, and saves the weights under runs/.
It uses a GPU if there is one, and takes a few minutes on one CPU core. Nothing is imported from
flatgpt, and nothing is arranged for speed. The layers have the names and shapes of model.py's.
From the same weights and batches, `train.py --optimizer adamw` reaches the same model.

Shapes: B sequences, T tokens in a sequence, C the model's width, H heads, V possible tokens.
"""

import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Module):
    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(n_in, n_out))
        self.bias = nn.Parameter(torch.zeros(n_out))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class SelfAttention(nn.Module):
    """Each token takes a mean of the values so far, weighted by how its query fits their keys."""

    def __init__(self, C: int, H: int) -> None:
        super().__init__()
        self.H = H
        self.c_attn = Linear(C, 3 * C)  # queries, keys and values at once
        self.c_proj = Linear(C, C)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        qkv = self.c_attn(x).chunk(3, dim=2)
        # Each head works on its own C/H numbers of every token: (B, T, C) -> (B, H, T, C/H).
        q, k, v = (part.view(B, T, self.H, -1).transpose(1, 2) for part in qkv)
        scores = q @ k.transpose(2, 3) / (C / self.H) ** 0.5  # (B, H, T, T): each query, each key
        # The causal mask hides later tokens, or the model could read what it is asked to predict.
        future = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(diagonal=1)
        weights = scores.masked_fill(future, -torch.inf).softmax(dim=3)  # they sum to 1
        heads = weights @ v  # (B, H, T, C/H)
        return self.c_proj(heads.transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    """The feed-forward layer, on each token separately. GELU is a smooth max(x, 0)."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.c_fc = Linear(C, 4 * C)
        self.c_proj = Linear(4 * C, C)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """Each layer reads a normalised copy of the residual stream `x`, and adds its result to `x`."""

    def __init__(self, C: int, H: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(C)
        self.attn = SelfAttention(C, H)
        self.ln_2 = nn.LayerNorm(C)
        self.mlp = MLP(C)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, V: int, context: int, C: int, H: int, layers: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(V, C)  # a vector for each token
        self.wpe = nn.Embedding(context, C)  # and one for each position
        self.h = nn.Sequential(*(Block(C, H) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(C)
        for embedding in self.wte, self.wpe:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        """For ids (B, T), the logits (B, T, V): a score for each token that could come next."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = self.wte(ids) + self.wpe(positions)
        x = self.h(x)
        return self.ln_f(x) @ self.wte.weight.T  # weight tying: the embedding once more


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Minus the log of the probability given to the token that really came next, on average."""
    log_p = logits - logits.logsumexp(dim=2, keepdim=True)  # the log of the softmax
    return -log_p.gather(2, targets[:, :, None]).mean()


def train(model: GPT, batches: Tensor, val_ids: Tensor, peak_lr: float, warmup: int) -> None:
    """One step of AdamW for each of the batches (steps, B, T + 1). `val_ids` is only scored."""
    beta1, beta2, weight_decay = 0.9, 0.95, 0.1
    weights = list(model.parameters())
    means = [torch.zeros_like(w) for w in weights]  # moving averages of the gradient
    squares = [torch.zeros_like(w) for w in weights]  # and of its square
    for step, ids in enumerate(batches):
        loss = cross_entropy(model(ids[:, :-1]), ids[:, 1:])  # each token predicts the next
        grads = torch.autograd.grad(loss, weights)
        norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
        # The learning rate rises during the warm-up, then falls in a straight line.
        left = (len(batches) - step) / (len(batches) - warmup)
        lr = peak_lr * ((step + 1) / warmup if step < warmup else left)
        with torch.no_grad():
            for w, grad, mean, square in zip(weights, grads, means, squares, strict=True):
                grad = grad / max(norm, 1)  # clipping: one odd batch cannot throw the model far
                mean += (1 - beta1) * (grad - mean)
                square += (1 - beta2) * (grad**2 - square)
                # Bias correction: both averages began at 0, so at first they are too small.
                direction = mean / (1 - beta1 ** (step + 1))
                size = (square / (1 - beta2 ** (step + 1))).sqrt()
                if w.ndim == 2:  # weight decay shrinks matrices, and spares biases and norms
                    w.mul_(1 - lr * weight_decay)
                w.sub_(lr * direction / (size + 1e-8))  # about lr, however small the gradient is
        if step % 100 == 0 or step == len(batches) - 1:
            # A model that memorises its text (overfitting) shows it by a rising validation loss.
            with torch.no_grad():
                val_loss = cross_entropy(model(val_ids[:, :-1]), val_ids[:, 1:])
            print(f"step {step}  loss {loss:.3f}  val_loss {val_loss:.3f}", flush=True)


@torch.no_grad()
def sample(model: GPT, prompt: Sequence[int], n_new: int, temperature: float) -> list[int]:
    """Sample a token from the model's prediction, append it, and predict again."""
    ids = list(prompt)
    context = model.wpe.num_embeddings  # the model has no position for a token beyond these
    for _ in range(n_new):
        window = torch.tensor([ids[-context:]], device=model.wte.weight.device)
        logits = model(window)[0, -1]
        probabilities = (logits / temperature).softmax(dim=0)
        ids.append(int(torch.multinomial(probabilities, 1)))
    return ids


def random_batches(text: bytes, steps: int, B: int, T: int) -> Tensor:
    """Windows (steps, B, T + 1) from anywhere in the text. They may overlap: there is no epoch."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)  # the simplest tokenizer: bytes
    starts = torch.randint(len(tokens) - T, (steps, B, 1))
    return tokens[starts + torch.arange(T + 1)].long()


def main(files: Sequence[str], steps: int = 1000, B: int = 24, T: int = 64) -> None:
    standard_library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(Path(file).read_bytes() for file in files or standard_library)
    # The last tenth is the validation split. Windows held out at random would overlap the others.
    n_val = len(text) // 10
    if n_val <= T:
        sys.exit(f"the text is too short: it has {len(text)} bytes and needs {10 * (T + 1)}")
    # This finds a GPU (CUDA, or Apple's MPS). The model and its inputs must be on the same device.
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    batches = random_batches(text[:-n_val], steps, B, T).to(device)
    [val_ids] = random_batches(text[-n_val:], 1, 8 * B, T).to(device)  # larger, so less noisy
    model = GPT(V=256, context=T, C=128, H=4, layers=2).to(device)
    train(model, batches, val_ids, peak_lr=4e-3, warmup=steps // 20)

    # The name has the time in it, so that a new run leaves the weights of earlier ones alone.
    path = Path(time.strftime("runs/plain-%Y%m%d-%H%M%S.pt"))
    path.parent.mkdir(exist_ok=True)
    # To read it back: model.load_state_dict(torch.load(path, map_location="cpu"))
    torch.save(model.state_dict(), path)
    print(f"trained on {device}, saved to {path}")
    print(bytes(sample(model, b"\n", 400, temperature=0.7)).decode(errors="replace"))


if __name__ == "__main__":
    main(sys.argv[1:])
