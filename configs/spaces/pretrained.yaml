# Every kind of choice on a backbone: size, depth, each form of a block, and a new branch behind each stage.
version: 3
inputs: [[256, 128], [192, 96], [128, 64]]
cuts: [0, 1]
stem: {kind: template, backbone: resnet18.a1_in1k}
stages:
  - cells:
      - &cell
        block: [keep, skip, width_75, width_50]
        operation: [skip, pointwise, switch]
        attention: [none, channel, self_attention]
        inner: [batch, instance]
        experts: [pointwise, pointwise]
  - cells: [*cell]
  - cells: [*cell]
  - cells: [{<<: *cell, block: [stride_1, keep, skip, width_75, width_50]}]
head: {channels: 512, pool: max, stripes: 4, features: 512, groups: 4}
