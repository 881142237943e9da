# The figures that need a GPU, the most important first: make gpu-figures DATA=Market-1501-v15.09.15
# Each leaves a file in OUT. The same command skips those that are there, and continues a stopped training.
DATA ?= $(error Give DATA=, the folder of Market-1501)
OUT ?= runs/gpu-figures
SETTINGS ?= device=cuda
# Scoring and export take the rest of the ten minutes.
BUDGET := train.minutes=8

TRAININGS := bag_of_tricks resnet18 resnet50 from_scratch dinov2 cdnet
bag_of_tricks := --backbone resnet18.tv_in1k --config bag_of_tricks
resnet18 := --backbone resnet18.tv_in1k $(BUDGET)
resnet50 := --backbone resnet50.tv_in1k $(BUDGET)
from_scratch := --arch two_heads --config gpu $(BUDGET)
dinov2 := --backbone vit_small_patch14_dinov2.lvd142m $(BUDGET)
cdnet := --arch two_heads --config cdnet

.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: all

all: $(addprefix $(OUT)/,tests.txt bench-search.json bench-train.json $(TRAININGS:=/metrics.json))
	$(BIN)/reid-nas runs $(addprefix $(OUT)/,$(TRAININGS))

$(OUT):
	mkdir -p $@

$(OUT)/tests.txt: | $(OUT)
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name())"
	$(BIN)/pytest tests/test_gpu.py > $@ || { cat $@; false; }

$(OUT)/bench-%.json: | $(OUT)
	$(BIN)/reid-nas bench $* --data "$(DATA)" --rounds 9 --json $(SETTINGS) > $@

$(OUT)/%/metrics.json:
	$(BIN)/reid-nas train --data "$(DATA)" --out $(@D) $($*) $(SETTINGS)
