"""timm's ResNet-50 under `torch.compile`, in a process of its own.

Its arguments are the batch size, image size and class count. It reads step counts from standard
input, and prints a line when those steps are done.
"""

import sys


def serve_steps(batch_size: int, image_size: int, class_count: int) -> None:
    """Uses timm's fastest setup: one batch that stays on the GPU, channels last, bfloat16."""
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    model = timm.create_model("resnet50", num_classes=class_count)
    model = torch.compile(model.to("cuda", memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    images = torch.randn(batch_size, 3, image_size, image_size, device="cuda")
    images = images.to(memory_format=torch.channels_last)
    labels = torch.randint(class_count, (batch_size,), device="cuda")
    for line in sys.stdin:
        for _ in range(int(line)):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(loss.item(), flush=True)


if __name__ == "__main__":
    serve_steps(*map(int, sys.argv[1:]))
