"""Real PEFT, and torch's exporters, as the judges of an adapted model."""

import copy

import numpy as np

EXPORTERS = {
    "script": {"dynamo": False, "do_constant_folding": False},
    "script-folded": {"dynamo": False},
    "script-defaults": {"dynamo": False, "keep_initializers_as_inputs": True},
    "dynamo": {"optimize": False, "verbose": False},
    "dynamo-folded": {"verbose": False},
}


def export(model, path, exporter, **inputs):
    import torch

    options = EXPORTERS[exporter]
    torch.onnx.export(model.eval(), (*inputs.values(),), path, input_names=[*inputs], **options)
    return path


def trained(model, folder, dtype="float32", spread=0.2, **settings):
    """A copy of `model` with an adapter whose every tensor has moved, read back from `folder`."""
    import peft
    import torch

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                size = parameter.abs().mean() if "magnitude" in name else 1
                parameter += spread * size * torch.randn_like(parameter)
    adapted.to(getattr(torch, dtype)).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def distance(found, expected):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
