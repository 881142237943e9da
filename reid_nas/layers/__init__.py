"""Building blocks that know nothing about re-identification."""

from reid_nas.layers.attention import MultiHeadAttention
from reid_nas.layers.initialisers import get_init
from reid_nas.layers.segment import segment_softmax
from reid_nas.layers.switch import SwitchGate

__all__ = ["MultiHeadAttention", "SwitchGate", "get_init", "segment_softmax"]
