"""Small random LoRA adapters in PEFT's layout, written with NumPy alone."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trueroll.models import ModelConfig
from trueroll.models.weights import weight_shapes


def write_adapter(folder, base, seed=0, *, targets=("q_proj", "down_proj"), size=0.1, extra=None, **settings):
    """Returns the folder's path. `extra` are further tensors, under PEFT's names; None removes one."""
    random, tensors = np.random.RandomState(seed), {}
    for name, shape in weight_shapes(ModelConfig.load(base)).items():
        module = name.removesuffix(".weight")
        if module.endswith(targets):
            for factor, sizes in (("A", (4, shape[1])), ("B", (shape[0], 4))):
                values = (random.standard_normal(sizes) * size).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    tensors = {name: values for name, values in (tensors | (extra or {})).items() if values is not None}
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets} | settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)
