# Eight minutes on one GPU, from an ImageNet MobileNetV3, for under 2.5M parameters. Its score is unmeasured.
model: {space: mobile_large}
augment: {erase: 0.5, brightness: 0.1, contrast: 0.1}
search: {minutes: 1, max_params: 2500000}
train: {minutes: 6, lr: 0.02, frozen_stem: 0}
