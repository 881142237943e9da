# As `mobile`, for a GPU: larger inputs and a larger head. Every path has under 2.5M parameters.
version: 3
inputs: [[256, 128], [192, 96], [256, 96], [384, 128]]
cuts: [0]
stem: {kind: template, backbone: mobilenetv3_large_100.ra_in1k}
stages:
  - cells: [{operation: skip}]
  - cells: [{operation: skip}]
  - cells: [{block: [keep, stride_1x2, stride_1], operation: skip}]
head: {channels: 512, pool: max, stripes: 4, features: 512, groups: 4}
