"""Train a language model on its own samples, which a generator draws just before each step.

    python examples/on_policy.py

A tiny model learns from rewards alone to count on from a digit. The method is REINFORCE, in which
each answer is compared with the other answers to its prompt, as in GRPO.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import truestep as ts

DIGITS, ANSWERS_PER_PROMPT, ANSWER_TOKENS = 10, 16, 3


def sample(trainer):
    """Return rows of a prompt and its sampled answer, and the reward of each row."""
    prompts = torch.arange(DIGITS, device=trainer.device).repeat_interleave(ANSWERS_PER_PROMPT)
    with trainer.evaluating() as network:  # In eval mode, at the AMP level, and without gradients.
        rows = network.generate(prompts[:, None], do_sample=True, max_new_tokens=ANSWER_TOKENS)
    return rows, (rows[:, 1:] == (rows[:, :-1] + 1) % DIGITS).float().mean(1)


def rollouts(trainer):
    """Yield a batch for each step. The trainer asks for it only after the previous update."""
    while True:
        rows, rewards = sample(trainer)
        groups = rewards.view(-1, ANSWERS_PER_PROMPT)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten()
        labels = rows.clone()
        labels[:, :1] = -100  # The prompt is not learnt.
        yield {"input_ids": rows, "labels": labels}, advantages, rewards


def policy_gradient(network, batch):
    tokens, advantages, rewards = batch
    ts.log("reward", rewards)
    return -(advantages * ts.token_logprobs(network, tokens).sum(1)).mean()


torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
config = LlamaConfig(vocab_size=DIGITS, num_attention_heads=2, eos_token_id=None, **sizes)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
trainer = ts.create_trainer(model, ts.Objective(policy_gradient, count="samples"), optimizer)

print(f"reward before {sample(trainer)[1].mean():.3f}")
trainer.train(None, rollouts(trainer), max_steps=40)
print(f"reward after {sample(trainer)[1].mean():.3f}")
