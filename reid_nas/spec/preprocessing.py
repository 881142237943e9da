"""What a network expects of an image."""

Size = tuple[int, int]
"""Height, then width."""
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
