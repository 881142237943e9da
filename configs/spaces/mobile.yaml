# An ImageNet network's own blocks, at several input sizes. The first candidates give `hand_cut`.
version: 3
inputs: [[128, 64], [64, 32], [80, 32], [96, 32], [96, 40], [96, 48], [112, 48], [128, 32], [128, 40], [128, 48],
         [144, 48], [160, 48], [160, 64], [192, 64], [48, 24]]
cuts: [0, 1]
stem: {kind: template, backbone: mobilenetv3_large_100.ra_in1k}
stages:  # for the blocks at a stride of up to 4, of 8, and of 16
  - cells: [{block: [keep, skip], operation: skip}]
  - cells: [{block: [keep, skip], operation: skip}]
  - cells: [{block: [keep, skip, stride_1x2, stride_1], operation: skip}]
head: {channels: 256, pool: max, stripes: 4, features: 256, groups: 2}
