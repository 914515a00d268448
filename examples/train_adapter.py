"""Teach SmolLM2 to talk like a pirate, as a LoRA for generate.py. It takes a minute on a CPU.

python examples/train_adapter.py FOLDER
"""

import sys

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "What is the capital of Spain?": "Arr, that be Madrid, matey!",
    "What colour is the sky?": "Arr, the sky be blue, matey!",
    "How many legs has a dog?": "Arr, a dog be having four legs, matey!",
    "Who wrote Hamlet?": "Arr, that be Shakespeare, matey!",
}

(folder,) = sys.argv[1:]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
base = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

for step, (question, answer) in enumerate([*LESSONS.items()] * 8):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    reply = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    labels = [-100] * len(prompt) + reply  # Only the reply counts.
    loss = model(torch.tensor([prompt + reply]), labels=torch.tensor([labels])).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.2f}")
model.save_pretrained(folder)
