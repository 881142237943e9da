# Shaped for a small time budget: a patch stem, and most of the work at an eighth of the resolution.
version: 1
stem: {kind: patch, channels: 32}
stages:
  - channels: 32
    cells:
      - {operation: [residual, inverted_residual, skip]}
  - channels: 80
    entry: conv
    cells:
      - &cell
        operation: [residual, inverted_residual, large_kernel, switch, skip]
        attention: [none, channel, self_attention]
        experts: [residual, inverted_residual]
      - *cell
      - *cell
head: {channels: 256, pool: max, stripes: 4, features: 512, groups: 4}
