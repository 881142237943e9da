# As `pretrained`, with a last stride of 1 and a branch of parts beside the global one.
version: 2
stem: {kind: backbone, backbone: resnet18.a1_in1k, channels: 64}
stages:
  - channels: 64
    entry: backbone
    cells:
      - &cell
        operation: [skip, pointwise, switch]
        attention: [none, channel, self_attention]
        outer: [none, instance]
        experts: [pointwise, pointwise]
  - {channels: 128, entry: backbone, cells: [*cell]}
  - {channels: 256, entry: backbone, cells: [*cell]}
  - {channels: 512, entry: backbone, stride: 1, cells: [{<<: *cell, outer: none}]}
extra_heads: [{earlier: true, channels: 256, pool: max, stripes: 4, groups: 4}]
