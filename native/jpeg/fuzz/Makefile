# make SECONDS=60 [SEED=1]    fuzzes the decoder under ASan and UBSan. PYTHON needs NumPy and Pillow.

SECONDS ?= 60
SEED ?= $(shell date +%s)
PYTHON ?= python3
BUILD := ../../../build/fuzz
SOURCES := fuzz.cpp $(addprefix ../,avx2.cpp avx512.cpp decode.cpp header.cpp huffman.cpp)
HEADERS := $(wildcard ../*.h ../../common/*.h)

.PHONY: run program

run: $(BUILD)/jpeg
	$(PYTHON) seeds.py $(BUILD)
	$< $(SECONDS) $(SEED) $(BUILD)/*.jpg

program: $(BUILD)/jpeg

$(BUILD)/jpeg: $(SOURCES) $(HEADERS)
	mkdir -p $(BUILD)
	$(CXX) -std=c++17 -Og -g1 -I.. -fsanitize=address,undefined -fno-sanitize-recover=all $(SOURCES) -o $@
