stem: {channels: 8}
stages:
  - channels: 8
    cells: [{operation: [residual, skip], inner: [batch, instance]}]
  - channels: 16
    entry: conv
    cells: [{operation: [residual, switch, skip], attention: [none, self_attention], experts: [pointwise, residual]}]
