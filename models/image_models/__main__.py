"""python -m image_models: lists the registered models."""

from image_models.registry import MODEL_SPECS

USES = {"network": "--model", "backbone": "--model, --backbone", "head": "--model, for masks"}

if __name__ == "__main__":
    print(f"{'Name':20}{'Flag':21}Default --pretrained")
    for spec in MODEL_SPECS.values():
        weights = "that of --backbone" if spec.role == "head" else spec.default_weights or "none"
        print(f"{spec.name:20}{USES[spec.role]:21}{weights}")
