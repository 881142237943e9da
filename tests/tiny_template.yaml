inputs: [[64, 32], [48, 32], [32, 16]]
cuts: [0, 1]
stem: {kind: template, backbone: test_efficientnet}
stages:
  - cells: [{operation: skip}]
  - cells: [{block: [keep, skip, width_50], operation: skip}]
  - cells: [{block: [keep, skip, stride_1, width_50], operation: [skip, pointwise]}]
head: {channels: 16, pool: max, stripes: 2, features: 16}
