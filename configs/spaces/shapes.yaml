# For `search.strategy=trials`: the shape is open as well as the cells. The shipped survey lies in this space.
version: 2
input: [[64, 32], [80, 32], [80, 40], [96, 32], [96, 40], [96, 48], [112, 40], [112, 48], [112, 56], [128, 32],
        [128, 40], [128, 48], [128, 56], [128, 64], [144, 48], [160, 32], [160, 40], [160, 48], [160, 64],
        [192, 32], [192, 48], [192, 64], [192, 96], [256, 64], [256, 96]]
stem: {kind: [patch, conv], channels: [16, 24, 32, 48, 64]}
stages:
  - depth: [1, 2]
    cells: [{operation: [skip, residual, inverted_residual, multi_scale]}]
  - channels: [48, 64, 80, 96, 128, 160, 192, 256]
    entry: conv
    stride: [2, 1]
    depth: [1, 2, 3, 4, 5, 6]
    cells:
      - &cell
        operation: [residual, inverted_residual, multi_scale, large_kernel, omni_scale, switch, skip]
        attention: [none, channel, self_attention]
  - {channels: [96, 128, 192, 256], entry: conv, stride: [1, 2], depth: [0, 1, 2, 3], cells: [*cell]}
head:
  channels: [128, 192, 256, 384, 512, null]
  pool: [max, mean]
  stripes: [4, 1, 2, 3, 6, 8]
  features: [64, 128, 192, 256, 384, 512]
  groups: [4, 1, 2, 8]
towers: [1, 2, 3, 4]
