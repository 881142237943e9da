# Shaped for a small time budget: a patch stem, and most of the work at an eighth of the resolution.
version: 3
input: [128, 64]
stem: {kind: patch, channels: 32}
stages:
  - channels: 32
    cells:
      - {operation: [residual, inverted_residual, skip]}
  - channels: 128
    entry: conv
    cells:
      - &cell
        operation: [residual, inverted_residual, large_kernel, multi_scale, switch, skip]
        attention: [none, channel, self_attention]
        experts: [residual, inverted_residual]
      - *cell
      - *cell
# Muon's cost grows with the cube of the features: at 512 it took a third of each step.
head: {channels: 256, pool: max, stripes: 4, features: 256, groups: 4}
