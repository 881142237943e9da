# A cell behind each stage of a backbone. With the first candidates throughout, it is the backbone itself.
version: 1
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
  - channels: 512
    entry: backbone
    cells:
      # No instance norm here: pooling after it would give every image nearly the same features.
      - {<<: *cell, outer: none}
