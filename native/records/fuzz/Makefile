# make SECONDS=60 [SEED=1]    fuzzes framing and parsing under ASan and UBSan
# make arm SECONDS=5          does so for ARMv8, cross-compiled and emulated, without sanitizers

SECONDS ?= 60
SEED ?= $(shell date +%s)
BUILD := ../../../build/fuzz
SOURCES := fuzz.cpp $(addprefix ../,../common/crc32c.cpp decoders.cpp example.cpp framing.cpp locations.cpp reading.cpp source.cpp)
HEADERS := $(wildcard *.h ../*.h ../../common/*.h)
FLAGS := -std=c++17 -Og -g1 -Wall -Wextra -D_GLIBCXX_ASSERTIONS -I..

.PHONY: run program arm

run: $(BUILD)/records
	$< $(SECONDS) $(SEED)

program: $(BUILD)/records

arm: $(BUILD)/records-arm
	qemu-aarch64 $< $(SECONDS) $(SEED)

$(BUILD)/records: $(SOURCES) $(HEADERS)
	mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -fsanitize=address,undefined -fno-sanitize-recover=all $(SOURCES) -o $@

$(BUILD)/records-arm: $(SOURCES) $(HEADERS)
	mkdir -p $(BUILD)
	aarch64-linux-gnu-g++ $(FLAGS) -static $(SOURCES) -o $@
