# Shaped for a small time budget: a patch stem, and strided convolutions between the stages.
version: 1
stem: {kind: patch, channels: 32}
stages:
  - channels: 32
    cells:
      - {operation: [residual, inverted_residual, skip]}
  - channels: 64
    entry: conv
    cells:
      - &cell
        operation: [residual, inverted_residual, large_kernel, switch, skip]
        attention: [none, channel, self_attention]
        experts: [residual, inverted_residual]
      - *cell
  - channels: 128
    entry: conv
    cells: [*cell, *cell]
head: {stripes: 4, features: 256}
