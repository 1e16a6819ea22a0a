// The loops over many frames, each of which Python calls once a block.
#pragma once

#include <vector>

#include "decoders.h"
#include "framing.h"

namespace headrace {

// Feeds `decoder` until it has `max_rows`, or about `max_bytes` have been read or made. Returns the
// frame that ended this early: the end, a damaged one, or a good one that the decoder refused.
// `horizon` is the offset at which the caller expects to stop.
std::optional<Frame> read_block(Framer& framer, Decoder& decoder, uint64_t horizon, size_t max_rows,
                                size_t max_bytes);

// Hops over up to `count` frames. Gives the offset of each, and that of the end of the last.
std::vector<int64_t> scan(Framer& framer, size_t count);

// Reads each span of `source` to its place in `into`; false if the source ends too soon.
// A span is three numbers: its offset, its size and its place.
bool read_spans(Source& source, const int64_t* spans, size_t count, uint8_t* into, size_t room);

// Feeds `decoder` the records that lie end to end in `records`, up to the first that is not good,
// or until it holds `max_bytes`. `bounds` has `count + 1` offsets.
void decode_records(Bytes records, const int64_t* bounds, size_t count, Decoder& decoder,
                    size_t max_bytes);

}  // namespace headrace
